"""What follows a ranking: it is shown and kept, and the winners' runs are handed on."""

import json
import logging
import re
from collections.abc import Sequence
from typing import Any

from cl_sweep.console import counted
from cl_sweep.files import read_note, write_atomically
from cl_sweep.model.files import model_name
from cl_sweep.store.folder import find_runs, readable_name
from cl_sweep.store.planned import PlannedRun
from cl_sweep.sweep.launch import update_names
from cl_sweep.sweep.plan import with_references
from cl_sweep.sweep.tuning.ranking import Ranking

log = logging.getLogger(__name__)


def show(rankings: Sequence[Ranking]) -> None:
    for ranking in rankings:
        if lines := ranking.lines():
            log.info("\n%s", "\n".join(lines))
        for warning in ranking.warnings():
            log.warning("%s", warning)
    log.info("")


def announce(rankings: Sequence[Ranking]) -> list[PlannedRun]:
    """Returns the winners' final runs, with any references that they need."""
    show(rankings)
    finals = []
    for ranking in rankings:
        if ranking.winner:
            finals += ranking.winner.finals
            _keep(ranking)
    runs = with_references(finals)
    update_names(runs, [run.settings.method for run in finals])
    _warn_of_other_settings(runs)
    return runs


def _keep(ranking: Ranking) -> None:
    """Beside the final runs, since nobody reads the log of the job that chose them. Other streams' rankings stay."""
    if lines := ranking.lines():
        finals = ranking.contest.candidates[0].finals
        name = readable_name([ranking.contest.name.removeprefix("method=")])
        path = finals[0].settings.study_dir / "tuning" / f"{name}.txt"
        heading = f"== {'; '.join(sorted({', '.join(_place(run)) for run in finals}))} ==\n"
        parts = re.split(r"(?m)^(?=== )", path.read_text(encoding="utf-8")) if path.is_file() else []
        text = "\n".join([*lines, *(f"Warning: {warning}" for warning in ranking.warnings()), ""])
        write_atomically(path, "".join([*(it for it in parts if not it.startswith(heading)), heading, text]).encode())


def _place(run: PlannedRun) -> tuple[str, str, str]:
    """A winner is one only there."""
    return run.settings.stream.name, model_name(run.settings.model), run.settings.recipe


def _warn_of_other_settings(runs: Sequence[PlannedRun]) -> None:
    """A wider grid may have another winner. The tables would then show both, and invite a choice by the test score."""
    for study in dict.fromkeys(run.settings.study_dir for run in runs):
        own = [run for run in runs if run.settings.study_dir == study]
        methods = {(run.settings.method.name, getattr(run.settings.method.added_schedule, "name", None)) for run in own}
        chosen, folders, others = {_training(run.identity) for run in own}, {run.folder for run in own}, []
        for folder in find_runs(study):
            result = {} if folder in folders else read_note(folder.result_path)
            is_rival = (result.get("method"), result.get("added_schedule")) in methods
            is_rival &= (result.get("stream"), result.get("model"), result.get("recipe")) in set(map(_place, own))
            if is_rival and _training(result.get("identity", {})) not in chosen:
                others.append(folder.path.name)
        if others:
            log.warning(
                "%s also holds %s of these methods with other settings than the winners', which its tables will "
                "show too. Move them out if an earlier grid chose them: %s",
                study,
                counted(len(others), "run"),
                " ".join(others),
            )


def _training(identity: dict[str, Any]) -> str:
    # The epochs of a stream's tasks may be its own.
    train = {key: value for key, value in identity.get("train", {}).items() if not isinstance(value, dict)}
    return json.dumps([identity.get("method"), identity.get("lora"), train], sort_keys=True)
