"""What is recorded is what ran: one run for one computation, and a study that explains itself."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tracemalloc
from datetime import UTC, datetime

import pytest
import torch
from helpers import QUICK, ROOT, hash_of, plan, refusal, write, write_plugin
from interruptions import CONTEXT
from made_up import Tables

from cl_sweep.cli import main
from cl_sweep.plugins import identity
from cl_sweep.store.folder import RunFolder
from cl_sweep.sweep.freeze import FrozenCode
from cl_sweep.train.checkpoint import load_state, save_state

SHORT = ("train.limit=4", "eval.limit=1")
PLUGIN = "@dataclass\nclass Mine(Method):\n    strength: float = 1\n"


@pytest.mark.parametrize(
    ("method", "idle"),
    [
        ("method=forecast data.holdout=8", "probe.clip=1 probe.std_floor=1"),
        ("method=forever schedule=uniform", "clock.speed=2"),
    ],
)
def test_a_key_without_an_effect_makes_no_new_run(method, idle):
    assert hash_of(*method.split()) == hash_of(*method.split(), *idle.split())


@pytest.mark.parametrize(
    "typed",
    [
        "method=gate schedule=uniform",
        "method=baseline,olora schedule=gate",
        "method=forever schedule=uniform method.days=[1,2]",
        "method=olora +method.passes=3",
        "method=gate +method.passes=3",
    ],
)
def test_what_is_typed_in_vain_is_refused(capsys, typed):
    message = refusal(capsys, ["-m", *QUICK, "dry_run=true", *typed.split()])
    assert "would have no effect" in message or "would take its place" in message


def test_a_key_that_acts_somewhere_in_a_sweep_is_not_refused():
    assert len(plan("method=olora,uniform", "+method.passes=3,4")) == 3
    assert len(plan("method=gate", "schedule=null,uniform")) == 2
    assert hash_of("schedule=uniform") == hash_of("method=uniform")


def test_a_parts_key_sets_the_key_that_it_repeats():
    nested, plain = (plan("method=forever", f"{key}=3")[0] for key in ("method.replay.epochs", "replay.epochs"))
    assert (nested.hash, nested.resolved) == (plain.hash, plain.resolved) and plain.hash != hash_of("method=forever")


def test_the_built_in_methods_are_as_recorded():
    """After an edit, raise the `version` of each method whose results it changes. Then run `make checksums`."""
    assert identity.record() == identity.RECORD.read_text(encoding="utf-8")


def test_an_edit_to_a_built_in_method_makes_new_runs_of_those_that_use_it(tmp_path):
    for folder in ("cl_sweep", "conf"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    edits = {"methods/olora": "X = 1", "methods/ewc": "X = 1", "replay/gate": "X = 1", "methods/lwf": "# a comment"}
    for name, line in edits.items():
        with (tmp_path / "cl_sweep" / f"{name}.py").open("a") as file:
            file.write(f"\n{line}\n")
    grid = "method=none,olora,ewc,mix,lwf,baseline,gate"
    words = [sys.executable, "-m", "cl_sweep", "-m", *QUICK, grid, "dry_run=true", "launcher.estimate=false"]
    listing = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert [run.settings.method.name for run in plan(grid) if run.hash not in listing] == ["olora", "ewc", "gate"]


def test_a_study_keeps_its_command_date_and_plugin_and_a_comment_changes_nothing(study, tmp_path, capsys):
    arguments = *write_plugin(tmp_path, PLUGIN), *SHORT
    provenance = study.run(*arguments).result["provenance"]
    assert shlex.split(provenance["command"])[3:] == study.arguments("--multirun", *arguments)
    assert (datetime.now(UTC) - datetime.fromisoformat(provenance["date"])).days == 0
    [copy] = study.output_dir.glob("default/plugins/*/my_method.py")
    assert copy.read_text() == (tmp_path / "conf" / "my_method.py").read_text()

    write_plugin(tmp_path, f'# Mine.\n{PLUGIN}    """Its strength."""\n')
    assert study.sweep(*arguments) == []
    study.run(*arguments, "seed=1")
    study.run(*arguments, "seed=2", "study=another")
    tables = Tables(tmp_path, capsys)
    tables(study.output_dir)
    assert tables.rows("table1", "method", "runs") == [["mine", 3]]
    write_plugin(tmp_path, f"{PLUGIN}X = 1\n")
    assert len(study.sweep(*arguments)) == 1

    assert main(["export", str(study.output_dir / "another"), str(tmp_path / "public")]) == 0
    command = json.loads((tmp_path / "public" / "results.jsonl").read_text())["provenance"]["command"]
    assert "method=mine train.limit=4" in command and str(tmp_path) not in command and "another" not in command


@pytest.mark.parametrize(
    ("line", "typed", "counts"),
    [
        ("(Path(__file__).parent / 'data' / 'table.txt').read_text()", (), True),
        ("open('conf/data/table.txt').read()", (), True),
        ("open(self.table).read()", ("method.table=conf/data/table.txt",), True),
        ("open(self.table, 'a').write('log')", ("method.table=conf/data/table.txt",), False),
        ("log = Path('conf/data/table.txt'); log.write_text('log')", (), False),
        ("with Path('conf/data/table.txt').open(mode='w') as file: file.write('log')", (), False),
        ("torch.save(model.weights, 'conf/data/table.txt')", (), False),
        ("path = 'conf/data/table.txt'; open(path)\n    def _log(self): path = 'log'; open(path, 'w')", (), True),
        ("self._log(1, to='conf/data/table.txt')\n    def _log(self, text, to): open(to, 'a').write(text)", (), False),
        ("data = Path('conf/data'); open(data / 'table.txt'); open(data / 'log.txt', 'w')", (), True),
        ("self.x = torch.load('conf/data/table.txt'); torch.save(self.x, 'copy.pt')", (), True),
    ],
)
def test_a_file_that_a_plugin_reads_is_in_its_identity_and_one_that_it_writes_is_not(
    tmp_path, monkeypatch, line, typed, counts
):
    monkeypatch.chdir(tmp_path)
    write_plugin(tmp_path, f"{PLUGIN}    table: str = ''\n    def begin_task(self, model, task):\n        {line}\n")
    hashes = set()
    for content in ("1", "22"):
        write(tmp_path / "conf" / "data" / "table.txt", content)
        runs = plan("method=mine", *typed, config_dirs=[tmp_path / "conf"])
        hashes.add(runs[0].hash)
    assert len(hashes) == 1 + counts
    assert (b"22" in FrozenCode(runs, [tmp_path / "conf"], tmp_path).files.values()) == counts


def test_data_above_a_plugin_counts_from_any_folder_and_so_does_which_file_holds_what(tmp_path):
    line = "[open(Path(__file__).parent.parent / 'data' / name) for name in ('first.txt', 'later.txt')]"
    write_plugin(tmp_path, f"{PLUGIN}    def begin_task(self, model, task):\n        {line}\n")
    hashes = set()
    for first, later in ("12", "21"):
        write(tmp_path / "data" / "first.txt", first)
        write(tmp_path / "data" / "later.txt", later)
        hashes.add(plan("method=mine", config_dirs=[tmp_path / "conf"])[0].hash)
    assert len(hashes) == 2


def test_a_job_gets_no_script_that_would_hide_a_library(tmp_path):
    write_plugin(tmp_path, PLUGIN)
    for name in ("statistics", "my_plots"):
        write(tmp_path / "conf" / f"{name}.py", "")
    frozen = FrozenCode(plan("method=mine", config_dirs=[tmp_path / "conf"]), [tmp_path / "conf"], tmp_path)
    assert {path.name for path in frozen.files if len(path.parts) == 1} == {"my_method.py", "my_plots.py"}


def test_each_use_of_one_class_has_its_data_in_the_identity(tmp_path):
    write_plugin(tmp_path, f"{PLUGIN}    table: str = ''\n")
    for name in "ab":
        text = f"name: {name}\n_target_: my_method.Mine\ntable: {write(tmp_path / f'{name}.txt', name)}"
        write(tmp_path / "conf" / "method" / f"{name}.yaml", text)
    hashes = set()
    for name in "aab":
        write(tmp_path / f"{name}.txt", "more" * len(hashes))
        hashes.add(plan("method=a+b", config_dirs=[tmp_path / "conf"])[0].hash)
    assert len(hashes) == 3


def add_tags(path, name):
    for number in range(15):
        RunFolder(path).add_tags([f"{name}{number}"])


def test_commands_that_change_one_result_at_once_lose_nothing(tmp_path, capsys):
    folder = Tables(tmp_path, capsys).runs.add("a", 50)
    processes = [CONTEXT.Process(target=add_tags, args=(folder.path, name)) for name in "abc"]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert len(folder.tags()) == 45


def test_the_latest_label_stands_whatever_the_files_times(tmp_path, capsys):
    tables = Tables(tmp_path, capsys)
    first, _ = tables.runs.add_seeds("z", [50, 60])
    first.relabel("New")
    os.utime(first.result_path, (0, 0))
    tables.of_runs()
    assert tables.rows("table1", "method", "runs") == [["New", 2]]


def test_a_caches_filling_and_a_shared_first_task_are_booked_apart(study, tmp_path, capsys):
    first, second = (study.run("lora.layers=1", f"method={name}").result for name in ("none", "steps"))
    assert first["cache_seconds"] > 0 == second["cache_seconds"]
    assert 0 < first["first_task_seconds"] == second["first_task_seconds"] < second["cost"]["train"]["seconds"]
    tables = Tables(tmp_path, capsys)
    tables(study.output_dir)
    assert tables.frame("costs")["first_task_seconds"].tolist() == pytest.approx([first["first_task_seconds"]] * 2)


def test_equal_differences_that_are_large_are_no_tie(tmp_path, capsys):
    tables = Tables(tmp_path, capsys)
    for method, op in (("baseline", 100), ("none", 33.33), ("same", 100), ("near", 99.9)):
        for order in (1, 2, 3):
            tables.runs.add_seeds(method, [op] * 3, order=order)
    tables.of_runs()
    verdicts = dict(tables.rows("comparisons", "method", "verdict"))
    assert (verdicts["none"], verdicts["same"], verdicts["near"]) == ("worse", "equivalent", "equivalent")
    assert tables.frame("by_stream").query("method == 'none'")["mark"].isna().all()


def test_a_checkpoint_is_not_copied_in_memory(tmp_path):
    state = {"tensors": [torch.ones(2**18) for _ in range(16)]}
    tracemalloc.start()  # it sees bytes and buffers, and no tensors
    save_state(tmp_path / "state", state)
    loaded = load_state(tmp_path / "state")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 2**20 and all(map(torch.equal, loaded["tensors"], state["tensors"]))


def without_a_reader(commands):
    reader, writer = os.pipe()
    os.close(reader)
    for words in commands:
        sys.stdout, sys.stderr = (os.fdopen(os.dup(writer), "w") for _ in range(2))
        if main(words):
            sys.exit(1 + commands.index(words))


def test_every_command_outlives_a_closed_pipe(study):
    settings = study.arguments(*SHORT, "method=none")
    commands = [
        settings,
        ["tune", *settings, "train.lr=1e-3,2e-3", "--holdout=1", "--extend=0"],
        [*settings, "--info", "all"],
    ]
    commands += [[name, *settings] for name in ("status", "inspect", "stage", "doctor")]
    commands += [["export", str(study.output_dir), str(study.output_dir.with_name("public"))]]
    process = CONTEXT.Process(target=without_a_reader, args=(commands,))
    process.start()
    process.join()
    assert process.exitcode == 0 and len(study.finished()) == 4
