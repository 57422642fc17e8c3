"""A method file's parts as objects. No torch is needed, so this is also how a method is validated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from cl_sweep.config.fields import Part, describe
from cl_sweep.config.method import MethodSettings
from cl_sweep.errors import UserError, first_line
from cl_sweep.methods import Method
from cl_sweep.methods.interface.memory import ADD_A_MEMORY
from cl_sweep.replay import BatchSource, Cue, MixedBatches, Penalty, Schedule
from cl_sweep.replay.released import PenaltyAndBatches, as_method
from cl_sweep.replay.stateful import Stateful
from cl_sweep.train import hyperparameters, plugins
from cl_sweep.train.hooks import unknown_hooks
from cl_sweep.train.plugins import is_built_in, locate

T = TypeVar("T")


@dataclass(frozen=True)
class Parts:
    settings: MethodSettings
    method: Method
    schedule: Schedule
    objects: dict[str, Any]  # each method, schedule, cue, penalty and batch source, by its key in the file
    plugin_keys: list[str]  # of the plug-ins among them, and of the built-in parts that those are given
    files: dict[Path, Path]  # the researcher's own modules

    @property
    def label(self) -> str:
        settings, schedule = self.settings, self.schedule
        if added := settings.added_schedule:
            label = f"{settings.label or settings.name} + {added.label or schedule.label or added.name}"
        else:
            label = settings.label or schedule.label or settings.name
        variants = list(schedule.variants)
        if settings.memory and settings.memory.rule:
            displaces = "" if type(self.method).remember is Method.remember else " in place of its own"
            variants.append(f"{settings.memory.rule.replace('_', '-')} memory{displaces}")
        if settings.ema:
            variants.append(f"EMA {settings.ema.decay:g}")
        return f"{label} ({', '.join(variants)})" if variants else label

    @property
    def may_reuse_first_task(self) -> bool:
        """A released part is tried on a shared first task only if it asks to be."""
        method = self.method
        parts = (method.penalty_part, method.batch_source) if isinstance(method, PenaltyAndBatches) else ()
        return all(type(part) in (Penalty, BatchSource) or not part.acts_in_first_task for part in parts)

    def unknown_hooks(self) -> list[str]:
        messages = [text for part in self.objects.values() for text in unknown_hooks(part, self.files.values())]
        return list(dict.fromkeys(messages))


def build_parts(settings: MethodSettings) -> Parts:
    builder = _Builder(settings)
    schedule = builder.build_as("schedule", Schedule)
    if schedule is None:
        schedule = Schedule()
    group, name = ("schedule", settings.added_schedule.name) if settings.added_schedule else ("method", settings.name)
    if schedule.cues and not settings.probe:
        raise UserError(f"{group}={name} has cues, so its file needs `probe: ${{probe}}`.")
    if schedule.needs_budget and settings.passes is None and not settings.match:
        raise UserError(f"{group}={name} needs a number of passes: set {group}.passes=6 or {group}.match=gate.")
    for cue in schedule.cues:
        if not any(cue is built for built in builder.objects.values()):
            builder.add(f"cue {cue.name}", cue, arguments=())

    method = builder.build_method()
    if _needs_memory(method) and not settings.memory:
        raise UserError(f"method={settings.name} needs a memory, and has none. {ADD_A_MEMORY}")
    if settings.ema and type(method).weights_for is not Method.weights_for:
        raise UserError(
            f"method={settings.name} chooses the weights that are evaluated, so ema.decay cannot apply to it."
        )
    files = {
        place: path for target in plugins.plugin_targets(settings) for place, path in plugins.own_files(target).items()
    }
    return Parts(settings, method, schedule, builder.objects, builder.plugin_keys, files)


def _needs_memory(method: Method) -> bool:
    if isinstance(method, PenaltyAndBatches):
        return type(method.batch_source).replayed is MixedBatches.replayed
    return method.needs_memory or type(method).remember is not Method.remember


class _Builder:
    """Like Hydra's `instantiate`, but it leaves `${...}` in resolved text alone, and its errors name the key."""

    def __init__(self, settings: MethodSettings) -> None:
        self.settings = settings
        self.objects: dict[str, Any] = {}
        self.plugin_keys: list[str] = []

    def build_method(self) -> Method:
        settings = self.settings
        if settings.algorithm is None:
            return as_method(self.build_as("penalty", Penalty), self.build_as("batches", BatchSource))
        if settings.penalty or settings.batches:
            raise UserError(
                f"method={settings.name} has a `_target_`, so it cannot have `penalty` or `batches` too. "
                "Override the hooks `penalty` or `choose_batch` in its class."
            )
        target = settings.algorithm["_target_"]
        return self._construct(settings.algorithm, "method", partial(hyperparameters.checked, target))

    def build_as(self, key: str, role: type[T]) -> T | None:
        part: Part | None = getattr(self.settings, key)
        if part is None:
            return None
        built = self._build(part, f"method.{key}")
        if not isinstance(built, role):
            raise UserError(
                f"method.{key} of method={self.settings.name} needs the `_target_` of a {role.__name__} subclass."
            )
        return built

    def _build(self, value: Any, key: str) -> Any:
        if isinstance(value, list):
            return [self._build(item, f"{key}.{at}") for at, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        return self._construct(value, key) if "_target_" in value else self._arguments(value, key)

    def _arguments(self, part: Part, key: str) -> dict[str, Any]:
        return {name: self._build(item, f"{key}.{name}") for name, item in part.items() if name != "_target_"}

    def _construct(self, part: Part, key: str, check: Callable[[dict[str, Any]], dict[str, Any]] = dict) -> Any:
        built_before = len(self.objects)
        arguments = check(self._arguments(part, key))
        typed_key = key.replace("method.schedule", "schedule.schedule") if self.settings.added_schedule else key
        try:
            built = locate(part["_target_"])(**arguments)
        except ValidationError as error:
            raise UserError(describe(error, within=typed_key)) from error
        except (TypeError, ValueError) as error:
            raise UserError(f"{typed_key} cannot be built: {first_line(error)}.") from error
        if isinstance(built, Method | Stateful | Cue):
            self.add(key, built, arguments=list(self.objects)[built_before:])
        return built

    def add(self, key: str, part: Any, arguments: Sequence[str]) -> None:
        self.objects[key] = part
        if not is_built_in(type(part)):
            self.plugin_keys += [*arguments, key]
