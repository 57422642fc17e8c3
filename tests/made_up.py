"""Run folders with chosen scores, written without training, and the `tables` command to read them."""

import copy
import json
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import pandas as pd
from helpers import write

from cl_sweep.cli import main
from cl_sweep.report.grouping import make_groups
from cl_sweep.report.reading import read_folders
from cl_sweep.report.runs import as_frame
from cl_sweep.store.folder import RunFolder, find_runs
from cl_sweep.store.identity import digest

ORDERS = {1: "abc", 2: "bca", 3: "cab"}
SETTING = {
    "protocol_version": 1,
    "model": {"fingerprint": "f" * 64, "precision": "fp32", "chat_template": False},
    "lora": {"r": 8, "alpha": 32},
    "data": {"max_input_tokens": 32, "holdout": 0},
    "train": {"limit": 200, "epochs": 2, "lr": 0.001},
    "eval": {"split": "dev", "limit": 100, "matrix": "full"},
}


def ending_at(op, tasks=3):
    """A matrix in which every score is 90 until the last stage."""
    return [[90] * stage + [None] * (tasks - stage) for stage in range(1, tasks)] + [[op] * tasks]


@dataclass
class MadeUp:
    root: Path
    made: int = 0

    def add(self, method, scores, order=1, seed=42, tasks=None, settings=None, examples=100, **keys):
        """`scores` is a matrix or an OP. `settings` change the identity, by dotted keys, and `keys` the result."""
        tasks = list(tasks or ORDERS[order])
        scores = scores if isinstance(scores, list) else ending_at(scores, len(tasks))
        checksums = [{"name": task, "checksums": {"train": keys.get("stream", "s"), "dev": task}} for task in tasks]
        identity = copy.deepcopy(SETTING) | {"seed": seed, "tasks": checksums, "method": {"name": method}}
        for key, value in (settings or {}).items():
            *path, last = key.split(".")
            reduce(lambda part, name: part.setdefault(name, {}), path, identity)[last] = value
        result = {
            "format_version": 2,
            "hash": digest(identity),
            "stream": "s",
            "order": order,
            "seed": seed,
            "method": method,
            "label": method,
            "model": "model",
            "recipe": "small",
            "tasks": tasks,
            "stages": tasks if len(scores) == len(tasks) else ["all"],
            "scores": scores,
            "invalid_labels": [[None] * len(tasks)] * len(scores),
            "replay_passes": 0,
            "schedule": {},
            "cost": {kind: {"tokens": 1000, "seconds": 1} for kind in ("train", "replay", "probe")},
            "warnings": [],
            "data": {task: {"metric": "exact_match", "labels": [], "scored": examples} for task in tasks},
            "identity": identity,
            "provenance": {"precision": "fp32", "device": "CPU", "model_revision": None},
        }
        self.made += 1
        folder = RunFolder(self.root / f"{self.made:04d}")
        write(folder.result_path, json.dumps(result | keys))
        return folder

    def add_seeds(self, method, ops, **options):
        return [self.add(method, op, seed=seed, **options) for seed, op in enumerate(ops, 1)]

    def groups(self):
        """For tests that need no table, since the whole command takes a quarter of a second."""
        return make_groups(as_frame(read_folders(find_runs(self.root))[0]))


class Tables:
    """Runs the command, and returns its output with runs of spaces folded."""

    def __init__(self, folder, capsys):
        self.folder, self.out, self.capsys = folder, folder / "out", capsys
        self.runs = MadeUp(folder / "runs")

    def __call__(self, *arguments):
        self.capsys.readouterr()
        assert main(["tables", *map(str, arguments), "--out", str(self.out)]) == 0
        return "\n".join(" ".join(line.split()) for line in self.capsys.readouterr().out.splitlines())

    def of_runs(self, *options):
        return self(self.runs.root, *options)

    def csv(self, text, *options):
        return self(write(self.folder / "scores.csv", text), *options)

    def frame(self, name):
        return pd.read_csv(self.out / f"{name}.csv")

    def rows(self, name, *columns):
        return self.frame(name)[list(columns)].to_numpy().tolist()

    def text(self, name):
        return (self.out / name).read_text(encoding="utf-8")
