"""W&B mirrors a run. The run folder is the record, so no fault here may reach the run."""

import logging
import tempfile
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from typing import Any

from cl_sweep.errors import UserError, first_line
from cl_sweep.files import read_note, write_json
from cl_sweep.store.folder import FORMAT_VERSION
from cl_sweep.store.planned import PlannedRun
from cl_sweep.train.loop import Event, Runner

log = logging.getLogger(__name__)

START_SECONDS = 60
FINISH_SECONDS = 60
FINISH_SECONDS_WHEN_STOPPED = 10  # SLURM kills a job some 30 s after it asks it to stop


class Tracker:
    def __init__(self, run: PlannedRun, runner: Runner, resumed: bool) -> None:
        self.planned, self.runner, self.resumed = run, runner, resumed
        self.steps_before = [0, *accumulate(stage.steps for stage in runner.stages)]
        self.run: Any = None
        self.failed = False
        if run.settings.wandb.mode != "disabled":
            self._guarded(self._start)

    def __call__(self, event: Event) -> None:
        if self.run and not self.failed:
            self._guarded(lambda: self._log(event))

    def close(self, result: dict[str, Any] | None, was_stopped: bool) -> None:
        if self.run is None:
            return
        # `finish` waits for an upload, which may never end.
        end = self._mark_preempted if was_stopped else lambda: self._finish(result)
        thread = threading.Thread(target=self._guarded, args=(end,), daemon=True)
        thread.start()
        thread.join(FINISH_SECONDS if result else FINISH_SECONDS_WHEN_STOPPED)

    def _start(self) -> None:
        try:
            self._open(self._known_id() or self._new_id())
        except Exception as error:
            if "deleted" not in str(error):
                raise
            log.info("This run was deleted in W&B, which never takes an id twice. It goes on there as a new one.")
            self._open(self._new_id())

    def _known_id(self) -> str | None:
        """A run that starts afresh is a new one in W&B too, or its steps would follow those of an earlier try."""
        return read_note(self.planned.folder.wandb_id_path).get("id") if self.resumed else None

    def _new_id(self) -> str:
        run_id = uuid.uuid4().hex[:12]
        write_json(self.planned.folder.wandb_id_path, {"format_version": FORMAT_VERSION, "id": run_id})
        return run_id

    def _open(self, run_id: str) -> None:
        import wandb

        planned, settings = self.planned, self.planned.settings
        self.run = wandb.init(
            mode=settings.wandb.mode,
            project=settings.wandb.project,
            entity=settings.wandb.entity,
            group=settings.study,
            name=planned.name,
            tags=planned.folder.tags() or None,
            id=run_id,
            resume="allow",  # offline too, where `wandb sync` would otherwise let a later folder replace an earlier one
            reinit="create_new",
            config={key: value for key, value in planned.resolved.items() if key != "launcher"},
            dir=planned.folder.path,
            # Its metadata would hold the command line and SLURM's variables, and either may have a token.
            settings=wandb.Settings(silent=True, console="off", x_disable_meta=True, init_timeout=START_SECONDS),
        )
        # W&B's own step starts again when an offline run resumes.
        self.run.define_metric("*", step_metric="stream_step")

    def _log(self, event: Event) -> None:
        cursor = self.runner.cursor
        if event["event"] == "step":
            values = {key: value for key, value in event.items() if key not in ("event", "task", "step")}
        elif event["event"] == "replay":
            values = {"replays": len(self.runner.record.replays)}
        elif event["event"] == "score":
            values = {f"score/{event['scored']}": event["score"]}
        else:
            return
        self.run.log(values | {"stream_step": self.steps_before[cursor.stage] + event.get("step", cursor.step)})

    def _finish(self, result: dict[str, Any] | None) -> None:
        import wandb

        try:
            if result:
                self.run.summary.update({key: result[key] for key in ("op", "bwt", "replay_passes", "cost", "scores")})
                rows = [[stage, *scores] for stage, scores in zip(result["stages"], result["scores"], strict=True)]
                self.run.log({"score_matrix": wandb.Table(columns=["after task", *result["tasks"]], data=rows)})
        finally:
            self.run.finish(exit_code=0 if result else 1)

    def _mark_preempted(self) -> None:
        """So that W&B shows a requeued run as preempted, and not as failed or crashed."""
        import wandb

        try:
            self.run.mark_preempting()
            self.run.finish(exit_code=1)
        except Exception:  # SLURM's TERM ends W&B's helper process too
            with suppress(Exception):
                wandb.teardown()
            self._open(self.run.id)
            self.run.mark_preempting()
            self.run.finish(exit_code=1)

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            if not self.failed:
                log.warning("W&B failed, and the run goes on without it: %s.", first_line(error))
            self.failed = True


def try_wandb(mode: str) -> str:
    """For `doctor`. It leaves no run behind, here or in W&B."""
    import wandb

    quiet = wandb.Settings(mode=mode, silent=True, console="off", init_timeout=START_SECONDS)
    try:
        if mode == "online":
            wandb.setup(quiet)
            if not wandb.login(prompt=False, verify=True):
                raise UserError("it has no key")
        with tempfile.TemporaryDirectory() as folder:
            wandb.init(mode="offline", dir=folder, settings=quiet).finish()
    except Exception as error:
        way_out = "Run `wandb login`, or use wandb.mode=offline" if mode == "online" else "Use wandb.mode=disabled"
        raise UserError(f"The runs would not be mirrored: {first_line(error)}.\n{way_out}.") from error
    finally:
        wandb.teardown()
    return "the server accepts your key" if mode == "online" else "it records offline"
