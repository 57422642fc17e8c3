"""Signals, checkpoints, the lock and a full disk."""

import errno
import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
from helpers import LEARNS, ROOT, Study, as_released, plan, refusal, write
from interruptions import run_in_pieces, run_until, start, stop_after, stopping_at

from cl_sweep.cli import main
from cl_sweep.store.folder import RunFolder
from cl_sweep.sweep.status import statuses
from cl_sweep.train.checkpoint import load_state, save_state
from cl_sweep.train.loop import Runner
from cl_sweep.train.signals import StopRequest

# Scoring in several batches, so that a signal can fall between two.
GATE = (*LEARNS, "train.epochs=2", "method=gate", "method.target=hidden", "compute.score_tokens=200")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return Study(tmp_path_factory.mktemp("undisturbed")).run(*GATE)


def folder_of(study):
    [path] = (study.output_dir / "default").glob("demo-*")
    return RunFolder(path)


@pytest.mark.parametrize("number", [signal.SIGUSR2, signal.SIGKILL], ids=lambda number: number.name)
def test_a_run_that_is_hit_again_and_again_ends_as_an_undisturbed_one(undisturbed, study, capsys, number):
    draw, killed = random.Random(int(number)), number == signal.SIGKILL
    arguments = study.arguments(*GATE, "checkpoint.seconds=0")
    for during, latest in [("score", 2), ("replay", 3), ("train", 9), ("save", 3)]:
        assert run_until(arguments, number, during, draw.randint(1, latest)) == (-number if killed else 128 + number)
        assert not study.finished()
    assert main(["status", str(study.output_dir)]) == 0
    assert "1 interrupted" in (status := capsys.readouterr().out) and ("killed at" if killed else number.name) in status
    if killed:
        assert run_until(arguments, number, "result", 1) == -number
    resumed = study.run(*GATE)
    assert resumed.essence() == undisturbed.essence()
    assert sorted(path.name for path in resumed.path.iterdir()) == sorted(
        path.name for path in undisturbed.path.iterdir()
    )
    assert "Resuming at" in (resumed.path / "run.log").read_text()


@pytest.mark.parametrize(
    "method",
    [
        "method=forever clock.scope=stream",
        "method=ssr method.keep_unfinished=true",
        "method=aim_merging method.task_steps=2 method.memory_steps=1 train.epochs=4",
        "method=forecast data.holdout=8 method.passes=3 probe.interval=1 replay.closing=true",
        "method=end replay.closing=true method.passes=2",
    ],
)
def test_other_settings_and_combinations_resume_exactly(study, monkeypatch, method):
    """`check` covers each method's file as it is."""
    arguments = (*method.split(), "memory.fraction=0.4")
    whole = study.run(*arguments, "study=whole")
    assert run_in_pieces(study, monkeypatch, arguments, 13).essence() == whole.essence()


def test_a_signal_during_the_last_piece_of_work_still_finishes_the_run(study, monkeypatch):
    stop_after(monkeypatch, 1 + 24 + 1 + 3)  # joint training: the start, its steps, the end and three tasks' scores
    assert study.main("method=joint") == 0
    assert len(study.finished()) == 1


def test_a_second_ctrl_c_does_not_wait():
    stop = StopRequest()
    stop.handle(signal.SIGINT, None)
    with pytest.raises(KeyboardInterrupt):
        stop.handle(signal.SIGINT, None)


def test_a_damaged_checkpoint_falls_back_to_the_one_before(undisturbed, study, monkeypatch, capsys):
    with stopping_at(monkeypatch, stage=1, step=9):
        study.main(*GATE)
    newest, _ = folder_of(study).checkpoint_paths()
    content = bytearray(newest.read_bytes())
    content[len(content) // 2] ^= 1
    newest.write_bytes(content)
    assert study.run(*GATE).essence() == undisturbed.essence()
    assert f"{newest.name} is damaged" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("checkpoints", "no earlier checkpoint is whole"),
        ("trace", "shorter than"),
        ("precision", "began in bf16"),
        ("format", "Upgrade"),
    ],
)
def test_a_run_that_cannot_go_on_says_why_and_loses_nothing(study, monkeypatch, capsys, fault, words):
    with stopping_at(monkeypatch, stage=1, step=2):
        study.main()
    folder = folder_of(study)
    newest = folder.checkpoint_paths()[0]
    state = load_state(newest)
    if fault in ("checkpoints", "trace"):
        for path in folder.checkpoint_paths() if fault == "checkpoints" else [folder.trace_path]:
            os.truncate(path, 10)
    elif fault == "precision":
        state["environments"][0]["precision"] = "bf16"
        save_state(newest, state)
    else:
        save_state(newest, state | {"format_version": 99})
    before = [path.read_bytes() for path in (*folder.checkpoint_paths(), folder.trace_path)]
    assert words in refusal(capsys, study.arguments())
    assert [path.read_bytes() for path in (*folder.checkpoint_paths(), folder.trace_path)] == before


def change_a_digit(path):
    content = path.read_bytes()
    at = content.index(b'": 0') + 3
    path.write_bytes(content[:at] + b"1" + content[at + 1 :])


DAMAGE = {
    "trace deleted": ("trace.jsonl", Path.unlink),
    "trace zeroed": ("trace.jsonl", lambda path: path.write_bytes(bytes(path.stat().st_size))),
    "trace changed": ("trace.jsonl", change_a_digit),
    "predictions deleted": ("predictions", shutil.rmtree),
    "predictions changed": ("predictions/after-01/01-animal.jsonl", change_a_digit),
}


@pytest.mark.parametrize(
    ("version", "fault"),
    [("1", "trace zeroed"), ("1", "predictions changed"), *(("2", fault) for fault in DAMAGE)],
)
def test_a_run_does_not_go_on_with_a_hole_but_does_once_that_is_restored(study, capsys, version, fault):
    stored = ROOT / "tests" / "formats" / version
    arguments = as_released(json.loads((stored / "stopped.json").read_text())["ewc"]["arguments"])
    shutil.unpack_archive(stored / "stopped" / "ewc.zip", study.output_dir / "default")
    name, damage = DAMAGE[fault]
    damage(folder_of(study).path / name)
    assert name in refusal(capsys, study.arguments(*arguments))
    shutil.unpack_archive(stored / "stopped" / "ewc.zip", study.output_dir / "default")
    assert len(study.run(*arguments).predictions) == 6


@pytest.mark.parametrize("fault", ["trace deleted", "predictions deleted"])
def test_files_that_vanish_under_a_live_run_do_not_give_a_result_with_holes(study, monkeypatch, capsys, fault):
    name, damage = DAMAGE[fault]
    advance = Runner.advance

    def advance_and_damage(runner):
        advance(runner)
        if (runner.cursor.stage, runner.cursor.step) == (1, 3):
            damage(folder_of(study).path / name)

    monkeypatch.setattr(Runner, "advance", advance_and_damage)
    assert name in refusal(capsys, study.arguments("method=none"))
    assert not study.finished()


@pytest.mark.parametrize("writes_that_fit", [9, 20])
def test_a_full_disk_says_so_and_loses_no_finished_work(undisturbed, study, monkeypatch, capsys, writes_that_fit):
    study.run("method=none", "study=earlier")
    fsync, writes = os.fsync, iter(range(10**6))

    def filling(descriptor):
        if next(writes) >= writes_that_fit:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", filling)
        assert "The disk is full" in refusal(capsys, study.arguments(*GATE, "checkpoint.seconds=0"))
    assert statuses([plan(f"output_dir={study.output_dir}", *GATE)[0].folder])[0].detail.startswith("The disk is full")
    assert not list(study.output_dir.rglob("*.partial")) and len(study.finished()) == 1
    assert study.run(*GATE).essence() == undisturbed.essence()
    assert "Resuming at" in capsys.readouterr().out


def test_a_second_start_of_a_live_run_is_refused_and_a_dead_owner_blocks_nobody(study, capsys):
    owner = start(study.arguments(), signal.SIGSTOP, "train", 1)
    folder, deadline = plan(f"output_dir={study.output_dir}")[0].folder, time.monotonic() + 120
    try:
        while not folder.checkpoint_paths() and time.monotonic() < deadline:
            time.sleep(0.05)
        assert "is already running" in refusal(capsys, study.arguments())
        assert study.sweep() == []
        study.main("method=end", "method.match=fixed")
        assert "is held back" in capsys.readouterr().out
    finally:
        owner.kill()
        owner.join()
    assert study.run().result["replay_passes"] > 0


def test_two_starts_at_once_leave_one_writer(undisturbed, study):
    starts = [start(study.arguments(*GATE)) for _ in range(2)]
    for process in starts:
        process.join(120)
    [run] = study.finished()
    assert 0 in [process.exitcode for process in starts]
    assert run.essence() == undisturbed.essence()
    assert (run.path / "run.log").read_text().count("builtin:tiny on") == 1


def test_a_worker_on_each_device_and_a_crash_stays_alone(study, tmp_path, capfd):
    write(tmp_path / "conf" / "method" / "crash.yaml", "name: crash\n_target_: my_crash.Crash")
    write(
        tmp_path / "conf" / "my_crash.py",
        "import os\nfrom cl_sweep.methods import Method\n"
        "class Crash(Method):\n    def end_task(self, model, task):\n        os.kill(os.getpid(), 9)\n",
    )
    methods = ("method=uniform,none,crash", "method.match=gate")
    assert study.main("-m", "--config-dir", tmp_path / "conf", *methods, "launcher.devices=[0,1]") == 1
    output = capfd.readouterr().out
    assert "[GPU 0] " in output and "[GPU 1] " in output and "was killed by SIGKILL" in output
    on_workers = [run.essence() for run in study.finished()]
    assert on_workers == [
        run.essence() for run in study.sweep("method=uniform,none", "method.match=gate", "study=serial")
    ]
    assert len(on_workers) == 3 and all(run.reused for run in study.finished() if run.path.parent.name == "default")
