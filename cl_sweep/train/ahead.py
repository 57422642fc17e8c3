"""Trains a first task plainly and offers it. It has no run folder or checkpoint, since each run can do without it."""

from dataclasses import replace

from cl_sweep.config.method import MethodSettings
from cl_sweep.store.planned import PlannedRun
from cl_sweep.train.build import load_runner
from cl_sweep.train.checkpoint import load_state
from cl_sweep.train.first_task import Witness, offer_path, write_offer
from cl_sweep.train.progress import Progress
from cl_sweep.train.result import describe_environment
from cl_sweep.train.signals import StopRequest


def train_first_task(run: PlannedRun, stop: StopRequest, live: bool) -> bool:
    """True if it was not stopped."""
    stream = replace(run.settings.stream, orders=(run.settings.tasks[:1],), held_out=None, epochs=None)
    settings = replace(
        run.settings,
        method=MethodSettings(name="none"),
        stream=stream,
        order=1,
        train=run.settings.train_for(run.settings.tasks[0]),
        eval=replace(run.settings.eval, matrix="ends"),
    )
    identity = run.identity | {"tasks": run.identity["tasks"][:1], "held_out": ()}
    _, runner = load_runner(replace(run, settings=settings, identity=identity))
    path = offer_path(run, describe_environment(runner.learner))
    if path.is_file() and load_state(path):
        return True
    witness = Witness(runner)
    with runner.learner.kernels(), Progress(runner, live) as progress:
        runner.listeners.append(progress)
        while not (runner.finished or stop):
            runner.advance()
            progress.update()
    if runner.finished:
        write_offer(path, witness)
    return runner.finished
