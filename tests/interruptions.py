"""Runs that signal themselves at a chosen point, in this process or in a child."""

import multiprocessing
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from signal import SIGTERM, raise_signal

from cl_sweep.cli import main
from cl_sweep.model.learner import Learner
from cl_sweep.train.loop import Runner

# Forked from one process that has imported the libraries, a child starts at once.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["cl_sweep.train.attempt", "cl_sweep.sweep.launch", "cl_sweep.train.warm_start"])


@contextmanager
def stopping_at(monkeypatch, stage, step):
    advance = Runner.advance

    def advance_and_stop(runner):
        advance(runner)
        if (runner.cursor.stage, runner.cursor.step) == (stage, step):
            raise_signal(SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "advance", advance_and_stop)
        yield


def stop_after(monkeypatch, pieces):
    """From here on, each start is asked to stop after that many pieces of work."""
    advance, done = Runner.advance, []

    def counting(runner):
        advance(runner)
        done.append(1)
        if len(done) % pieces == 0:
            raise_signal(SIGTERM)

    monkeypatch.setattr(Runner, "advance", counting)


def run_in_pieces(study, monkeypatch, arguments, pieces):
    """Stopped and resumed after every so many pieces of work."""
    before = study.finished()
    with monkeypatch.context() as patch:
        stop_after(patch, pieces)
        codes = [study.main(*arguments)]
        while codes[-1] == 128 + SIGTERM:
            codes.append(study.main(*arguments))
    assert len(codes) > 2 and codes[-1] == 0
    [run] = [run for run in study.finished() if run not in before]
    return run


def start(arguments, signal=None, during=None, countdown=1):
    process = CONTEXT.Process(target=_child, args=(dict(os.environ), arguments, signal, during, countdown))
    process.start()
    return process


def run_until(arguments, signal, during, countdown):
    process = start(arguments, signal, during, countdown)
    process.join(120)
    return process.exitcode


def _child(environment, arguments, signal, during, countdown):
    os.environ.update(environment)
    owner, name, applies = {
        None: (Runner, "advance", lambda *_: False),
        "train": (Runner, "_train", lambda runner: runner.cursor.stage > 0),
        "replay": (Runner, "_replay", lambda _: True),
        "score": (Learner, "generate", lambda *_: True),
        # Between writing a checkpoint's bytes and giving them their name.
        "save": (Path, "replace", lambda _, target: Path(target).name.startswith("checkpoint")),
        "result": (Path, "replace", lambda _, target: Path(target).name == "result.json"),
    }[during]
    original = getattr(owner, name)

    def wrapper(*values):
        nonlocal countdown
        if applies(*values):
            countdown -= 1
            if countdown == 0:
                os.kill(os.getpid(), signal)
        return original(*values)

    setattr(owner, name, wrapper)
    sys.exit(main(arguments))
