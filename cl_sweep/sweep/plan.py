"""From a grid to distinct runs, each with its identity and its folder."""

import json
import logging
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from cl_sweep.compose.grid import Point
from cl_sweep.config.run import RunSettings
from cl_sweep.console import counted
from cl_sweep.data.streams import Sources
from cl_sweep.errors import UserError
from cl_sweep.model.files import fetch_model, find_model, model_name
from cl_sweep.plugins.identity import code_of
from cl_sweep.plugins.strategy import Strategy
from cl_sweep.store.folder import RUN_NAME, RunFolder, readable_name
from cl_sweep.store.identity import HASH_LENGTH, digest, run_identity
from cl_sweep.store.migrate import named_by_class
from cl_sweep.store.planned import PlannedRun
from cl_sweep.sweep.marks import model_marks, with_marks

log = logging.getLogger(__name__)


def plan_runs(points: Sequence[Point], download: bool) -> list[PlannedRun]:
    """The distinct runs, with each reference before the controls that match it."""
    asked_for = plan_each(points, download)
    runs, distinct = with_references(asked_for), len(set(map(id, asked_for)))
    if distinct < len(points):
        log.info(
            "The %d combinations are %s: the others differ only in settings that cannot change the result, such as "
            "a lambda or a cue that the method does not use.",
            len(points),
            counted(distinct, "distinct run"),
        )
    if added := len(runs) - distinct:
        log.info("Adding %s, whose passes the controls match.", counted(added, "reference run"))
    return runs


def with_references(runs: Sequence[PlannedRun]) -> list[PlannedRun]:
    """Each run once, after its reference."""
    every = (each for run in runs for each in (run.reference, run) if each)
    return list({(run.settings.study_dir, run.hash): run for run in every}.values())


def plan_each(points: Sequence[Point], download: bool) -> list[PlannedRun]:
    """A run for each point. Points that are the same run get the same object."""
    # All that can be checked without a model comes first, since fetching one may take minutes.
    sources = Sources()
    for point in points:
        for message in Strategy.of(point.settings).unknown_hooks():
            raise UserError(message)
        sources.checksums(point.settings)
    locate_model, existing = cache(fetch_model if download else find_model), cache(_existing_folders)
    runs: dict[tuple[Path, str], PlannedRun] = {}

    def plan(point: Point) -> PlannedRun:
        settings, reference = point.settings, plan(point.reference) if point.reference else None
        model = locate_model(settings.model, settings.data.cache)
        checksums, code = sources.checksums(settings), code_of(settings)
        identity = run_identity(
            settings,
            with_marks(checksums, settings, model) if model else checksums,
            model.fingerprint if model else f"{settings.model.path}@{settings.model.revision}",
            code.method,
            reference.identity if reference else None,
            code.metrics,
            model_marks(settings, model) if model else {},
        )
        if digest(other := named_by_class(identity)) in existing(settings.study_dir):
            identity = other
        run_hash, label = digest(identity), Strategy.of(settings).label
        name = f"{_readable_name(settings, label)}-{run_hash if model else '?' * HASH_LENGTH}"
        run = PlannedRun(
            settings=settings,
            resolved=point.resolved,
            label=f"{label}, matched to {reference.label}" if reference else label,
            identity=identity,
            model_folder=model.folder if model else None,
            model_revision=model.revision if model else None,
            folder=RunFolder(existing(settings.study_dir).get(run_hash, settings.study_dir / name)),
            reference=reference,
            command=point.command,
            plugin_copies={place: content for plugin in code.plugins for place, content in plugin.copies.items()},
            plugin_code={plugin.checksum: plugin.code for plugin in code.plugins},
        )
        run = runs.setdefault((settings.study_dir, run_hash), run)
        run.tags.extend(tag for tag in settings.tags if tag not in run.tags)
        return run

    planned = list(map(plan, points))
    for run in runs.values():
        if (
            run.settings.checkpoint.keep_adapters
            and run.folder.is_finished
            and not run.folder.kept_adapters_path.is_dir()
        ):
            log.warning("%s has finished without checkpoint.keep_adapters. Run it again in another study.", run.name)
    return planned


def fetch_data(runs: Sequence[PlannedRun]) -> None:
    """Downloads and checks every task once, so that no run, and no job without a network, finds one missing."""
    for run in with_distinct_data(runs):
        Sources().load(run.settings, run.checksums)


def with_distinct_data(runs: Sequence[PlannedRun]) -> list[PlannedRun]:
    return list({(json.dumps(run.checksums, sort_keys=True), run.settings.data): run for run in runs}.values())


def _readable_name(settings: RunSettings, label: str) -> str:
    method, match = settings.method, settings.schedule.match
    details = label.removeprefix(method.label or method.name).replace("λ=", "lambda").replace("α=", "alpha")
    details = f"-{details}" + (f"-as-{match}" if match else "")
    parts = (settings.stream.name, f"order{settings.order}", method.name + details, model_name(settings.model))
    return readable_name([*parts, settings.recipe, f"seed{settings.seed}"])


def _existing_folders(study_dir: Path) -> dict[str, Path]:
    """By hash: the readable part of a name changes when a model's folder is renamed, and the run does not."""
    folders = [path for path in study_dir.glob("*") if RUN_NAME.fullmatch(path.name)]
    return {path.name[-HASH_LENGTH:]: path for path in sorted(folders, key=lambda path: RunFolder(path).is_finished)}
