import json
import os
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

from cl_sweep.cli import main
from cl_sweep.compose.composer import Composer
from cl_sweep.compose.grid import expand
from cl_sweep.config.method import ClockSettings, ProbeSettings
from cl_sweep.config.run import TrainSettings
from cl_sweep.data.encoding import Example
from cl_sweep.replay.schedule import Stage
from cl_sweep.sweep.plan import plan_runs
from cl_sweep.train.attempt import Attempt

ROOT = Path(__file__).parent.parent
QUICK = ("stream=demo", "model=tiny", "recipe=smoke", "launcher=local", "compute.threads=1", "compute.device=cpu")
# Enough for the tiny model to learn each task's labels, so that scores and the perf cue are not all zero.
LEARNS = (
    "train.limit=48",
    "train.epochs=3",
    "train.lr=0.02",
    "eval.limit=12",
    "clock.calibration_steps=4",
    "lora.targets=[q_proj,v_proj,down_proj]",
    "memory.fraction=0.1",
    "probe.interval=4",
)


RELEASED_DEFAULTS = {
    "agem": ["projects=gradient"],
    "aim_merging": ["memory_weight=1"],
    "forever": ["restart_warmup=null"],
    "migu": ["rule=paper"],
    "nlora": ["product=paper", "strength=1e-4"],
    "recurrent_kif": ["memory_weight=1"],
    "sure": ["decay=0.995"],
    "tasl": ["skipped_steps=50"],
}


def as_released(arguments):
    """A released command, with the steps of CHANGELOG.md that keep it the same run."""
    words = arguments.split()
    kept = ["probe.source=memory", "eval.fit_answers=false"]
    if {"method=gate", "method.match=gate"} & set(words):
        kept.append("method.compares=s")
    if "schedule=gate" in words:
        kept.append("schedule.compares=s")
    if {"method=ewc", "method=subclasses"} & set(words):
        kept.append("method.strength=1000")
    for method, keys in RELEASED_DEFAULTS.items():
        kept += [f"method.{key}" for key in keys if f"method={method}" in words]
    if "recipe=olora" in words:
        kept += ["data.cut=right", "data.max_input_tokens=448", "train.backbone_dropout=false"]
        kept += ["train.loss_shards=1", "train.shuffle=own", "train.lr_schedule=constant"]
    if "recipe=demo" in words:
        kept += ["lora.layers=null", "train.limit=320", "train.epochs=1", "eval.limit=100"]
        kept += ["memory.fraction=0.05", "replay.closing=false"]
    return [*kept, *words]


def options_in(group):
    return {path.stem for path in (ROOT / "conf" / group).glob("*.yaml")}


def settings_of(*overrides):
    return expand(Composer(), [*QUICK, *overrides], multirun=False).points[0].settings


def plan(*overrides, config_dirs=()):
    return plan_runs(expand(Composer(config_dirs), [*QUICK, *overrides], multirun=True).points, download=False)


def hash_of(*overrides, config_dirs=()):
    return plan(*overrides, config_dirs=config_dirs)[-1].hash


def needs(available, what):
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


@dataclass
class Finished:
    path: Path

    @property
    def result(self):
        return json.loads((self.path / "result.json").read_text())

    @property
    def adapter(self):
        return (self.path / "adapter" / "adapter_model.safetensors").read_bytes()

    @property
    def trace(self):
        return [json.loads(line) for line in (self.path / "trace.jsonl").read_text().splitlines()]

    @property
    def steps(self):
        return [event for event in self.trace if event["event"] == "step"]

    @property
    def losses(self):
        """Of every optimiser step, in training and in replay."""
        events = [event for event in self.trace if event["event"] in ("step", "replay")]
        return [loss for event in events for loss in event.get("losses") or [event["loss"]]]

    @property
    def predictions(self):
        return {
            str(path.relative_to(self.path / "predictions")): [
                json.loads(line) for line in path.read_text().splitlines()
            ]
            for path in sorted((self.path / "predictions").rglob("*.jsonl"))
        }

    @property
    def tokens(self):
        return {kind: cost["tokens"] for kind, cost in self.result["cost"].items()}

    @property
    def reused(self):
        return self.result["provenance"]["first_task_reused"]

    def essence(self):
        """All that must not depend on how, or in how many pieces, a run was carried out."""
        result = self.result
        counts = {kind: (cost["steps"], cost["tokens"]) for kind, cost in result["cost"].items()}
        kept = {key: result[key] for key in ("hash", "scores", "invalid_labels", "replays", "schedule", "warnings")}
        adapters = [path.read_bytes() for path in sorted((self.path / "adapter").rglob("*.safetensors"))]
        assert adapters
        return kept, counts, self.trace, self.predictions, adapters


@dataclass
class Study:
    output_dir: Path

    def arguments(self, *overrides):
        return [*QUICK, f"output_dir={self.output_dir}", *map(str, overrides)]

    def main(self, *overrides):
        return main(self.arguments(*overrides))

    def sweep(self, *overrides):
        """The runs that this call finished."""
        before = self.finished()
        assert self.main("--multirun", *overrides) == 0
        return [run for run in self.finished() if run not in before]

    def run(self, *overrides):
        [run] = self.sweep(*overrides)
        return run

    def finished(self):
        return [Finished(path.parent) for path in sorted(self.output_dir.glob("*/*/result.json"))]


def refusal(capsys, arguments):
    """The message of a command that must end in a line or two, with a non-zero exit code."""
    capsys.readouterr()
    assert main(list(map(str, arguments))) != 0
    message = capsys.readouterr().err.strip()
    assert message.startswith("Error: ") and len(message.splitlines()) <= 2 and "Traceback" not in message, message
    return message


def example(prompt=(1, 2, 3), answer=(4, 256), shared=0, name="e", reference="a", max_new_tokens=6, task=""):
    return Example(name, tuple(prompt), shared, tuple(answer), max_new_tokens, (reference,), "exact_match", task=task)


def train_settings(**changes):
    values = {"limit": None, "epochs": 1, "batch_size": 1, "lr": 1e-3, "warmup_steps": 0, "weight_decay": 0, "clip": 1}
    return TrainSettings(**values | changes)


def stage(steps=100, memory=1, budget=None, name="task", seed=0, batch_size=1):
    examples = [example(name=f"new{at}") for at in range(steps * batch_size)]
    old = [example(name=f"old{at}") for at in range(memory)]
    return Stage(
        name, seed, train_settings(batch_size=batch_size), examples, (), (), "", (), None, old, old, budget, (0,)
    )


def clock_settings(**changes):
    return ClockSettings(**{"scope": "task", "calibration_steps": 24, "ladder": "doubling", "speed": 1} | changes)


def probe_settings(**changes):
    values = {"interval": 8, "count": 8, "kl_count": 6, "source": "memory", "std_floor": 1e-3, "clip": 3}
    return ProbeSettings(**values | changes)


def write(path, content, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return path


METHOD_HEADER = """\
from dataclasses import dataclass, field
import torch
from cl_sweep.methods import Method
from cl_sweep.replay import *
"""


def write_plugin(folder, code, file="_target_: my_method.Mine"):
    """Returns the arguments that run it as method=mine."""
    write(folder / "conf" / "my_method.py", METHOD_HEADER + textwrap.dedent(code))
    write(folder / "conf" / "method" / "mine.yaml", f"name: mine\n{file}\n")
    return "--config-dir", folder / "conf", "method=mine"


def runner_for(study, *overrides, config_dirs=()):
    [run] = plan(f"output_dir={study.output_dir}", *overrides, config_dirs=config_dirs)
    run.write_config()
    return Attempt(run).runner


def advance_to(runner, stage, phase="train"):
    while (runner.cursor.stage, runner.cursor.phase) != (stage, phase):
        runner.advance()
    return runner
