"""One run, as its only writer. Whatever goes wrong ends up in its folder and in its outcome, and stops nothing else."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Literal

from cl_sweep.errors import Diverged, UserError, explain, is_out_of_memory
from cl_sweep.model.files import fingerprint
from cl_sweep.plugins.identity import code_of
from cl_sweep.provenance import code_version
from cl_sweep.store.folder import RunFolder
from cl_sweep.store.planned import PlannedRun
from cl_sweep.train.signals import StopRequest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    state: Literal["finished", "interrupted", "failed"]
    detail: str = ""
    progressed: bool = False


def execute(run: PlannedRun, stop: StopRequest, live: bool = True, in_job: bool = False) -> Outcome:
    try:
        with run.folder.locked():
            if run.folder.is_finished:
                return Outcome("finished")
            if not in_job:
                run.folder.job_path.unlink(missing_ok=True)
            with logging_to(run.folder):
                outcome = _attempt(run, stop, live)
            if outcome.state != "finished":
                run.folder.write_last_state(outcome.state, outcome.detail)
            return outcome
    except (UserError, OSError) as error:
        log.error("%s", explain(error))
        return Outcome("failed", explain(error))
    finally:
        gc.collect()  # the next run needs this one's memory


def execute_first_task(run: PlannedRun, stop: StopRequest, live: bool = True) -> Outcome:
    """For all the runs that begin as `run` does."""
    try:
        _check_unchanged(run)
        _import_torch()
        from cl_sweep.train.attempt import train_first_task

        return Outcome("finished" if train_first_task(run, stop, live) else "interrupted")
    except Exception as error:
        log.warning("Each run will train the first task itself, as this failed: %s", explain(error))
        return Outcome("failed", explain(error))
    finally:
        gc.collect()


def _attempt(run: PlannedRun, stop: StopRequest, live: bool) -> Outcome:
    try:
        run.write_config()
        run.folder.write_state("running", "loading")
        _check_unchanged(run)
        code_version()  # read now, before a checkout can change under a long run
        _import_torch()
        from cl_sweep.train.attempt import Attempt, follow
        from cl_sweep.train.shards import other_processes

        with other_processes(run, follow):
            attempt = Attempt(run)
            if attempt.work(stop, live):
                return Outcome("finished", progressed=True)
        where = attempt.progress.position()
        log.info("Stopped by %s and saved at %s. The same command goes on from there.", stop.signals[0].name, where)
        return Outcome("interrupted", f"{stop.signals[0].name} at {where}", progressed=attempt.progress.pieces > 0)
    except Exception as error:
        log.debug("The traceback:", exc_info=True)
        if isinstance(error, Diverged):
            run.folder.diverged_path.touch()  # for `tune`
        cause = explain(error)
        expected = isinstance(error, UserError | OSError) or is_out_of_memory(error)
        log.error("%s", cause if expected else f"{cause}\nThe traceback is in {run.folder.log_path}")
        return Outcome("failed", cause)


@cache
def _import_torch() -> None:
    """Out of the collector's sight, which would search these libraries for seconds: now, after each run and at exit."""
    gc.disable()
    try:
        import_module("cl_sweep.train.attempt")
        gc.freeze()
    finally:
        gc.enable()


def _check_unchanged(run: PlannedRun) -> None:
    """A result must not be filed under the identity of files that have since been edited."""
    assert run.model_folder is not None
    if (
        fingerprint(run.model_folder, run.settings.model, run.settings.data.cache)
        != run.identity["model"]["fingerprint"]
    ):
        raise UserError(f"The model in {run.model_folder} has changed since this run was planned. Start it again.")
    now = code_of(run.settings)
    if {plugin.code for plugin in now.plugins} != set(run.plugin_code.values()):
        raise UserError(
            "A plug-in's source or data has changed since this run was planned. Start it again.\n"
            "A job finds data only beside or below the plug-in, in the working folder, or by an absolute path."
        )
    if now.method.get("edited") != run.identity["method"].get("edited"):
        raise UserError("The method's source has changed since this run was planned. Start it again.")


class _QuietFileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by the run, and not with a traceback for every line."""


@contextmanager
def logging_to(folder: RunFolder) -> Iterator[None]:
    handler = _QuietFileHandler(folder.log_path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("cl_sweep")
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        with suppress(OSError):
            handler.close()
