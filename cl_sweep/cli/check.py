"""`check`: whether a method's results can be trusted to be its own, however a run is carried out."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from cl_sweep.cli.settings import grid_of, parse, settings_parser
from cl_sweep.compose.grid import Point
from cl_sweep.console import show
from cl_sweep.plugins.strategy import Strategy
from cl_sweep.sweep.plan import plan_runs

DESCRIPTION = """\
Runs a method several times on a tiny model, and tests that it
  has no hook under an unknown name,
  is deterministic,
  resumes exactly from each phase, and
  gives the same result with a first task that another run has trained.
The exit code is 1 if it does not. Any setting can be added, such as schedule=gate or train.epochs=10.
"""

# Three tasks of 12 steps, with several steps to a replay pass and several batches to an evaluation.
SETTINGS = (
    "stream=demo",
    "model=tiny",
    "recipe=smoke",
    "launcher=local",
    "compute.device=cpu",
    "compute.threads=1",
    "compute.score_tokens=160",
    "train.epochs=3",
    "data.holdout=8",
    "memory.fraction=0.3",
)


def main(arguments: list[str]) -> int:
    options = parse(settings_parser("check", DESCRIPTION), arguments)
    with tempfile.TemporaryDirectory() as folder:
        own = [f"output_dir={folder}", "wandb.mode=disabled", "compute.reuse_first_task=true"]
        options.settings = [*SETTINGS, *options.settings, *own]
        passed = [_check(point) for point in grid_of(options).points]
    return 0 if all(passed) else 1


def _check(point: Point) -> bool:
    strategy = Strategy.of(point.settings)
    show(f"Checking {strategy.label}")
    if unknown := strategy.unknown_hooks():
        show("\n".join(f"  FAILED  {message}" for message in unknown))
        return False
    show("  ok      every hook is known")

    from cl_sweep.train.check import findings  # the first import of torch

    passed = True
    with _quietly():
        for finding in findings(plan_runs([point], download=True)[-1]):
            show(finding)
            passed &= not finding.failed
    return passed


@contextmanager
def _quietly() -> Iterator[None]:
    logger = logging.getLogger("cl_sweep")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
