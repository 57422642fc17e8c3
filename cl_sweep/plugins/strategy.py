"""A run's method and schedule as objects. No torch is needed, so this is also how their settings are validated."""

import inspect
from dataclasses import MISSING, Field, fields, is_dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, get_type_hints

from cl_sweep.config.fields import validated
from cl_sweep.config.method import MethodSettings, ScheduleSettings
from cl_sweep.config.run import RunSettings
from cl_sweep.data.encoding import NO_ANSWERS
from cl_sweep.errors import UserError, first_line
from cl_sweep.methods import Method
from cl_sweep.methods.combined import Combined, is_routed, overrides
from cl_sweep.methods.interface.memory import ADD_A_MEMORY
from cl_sweep.metrics.registry import PERPLEXITY
from cl_sweep.model.layer import NEEDS_PAIRS
from cl_sweep.plugins.hooks import unknown_hooks
from cl_sweep.plugins.sources import locate, own_files
from cl_sweep.replay import Cue, Schedule

ADAPTER_LABELS = {"dora": "DoRA", "rslora": "rsLoRA", "full": "all weights"}


class Strategy:
    @staticmethod
    def of(run: RunSettings) -> "Strategy":
        strategy, own = Strategy(run.method, run.schedule, run.adapter, run.shards), run.stream.tasks
        raw_texts = [task for task in run.tasks if task in own and own[task].metric == PERPLEXITY]
        if raw_texts and any(method.needs_answers for method in strategy.methods):
            raise UserError(NO_ANSWERS.format(raw_texts[0]))
        return strategy

    def __init__(
        self, method: MethodSettings, schedule: ScheduleSettings, adapter: str = "lora", shards: int = 1
    ) -> None:
        self.parts: dict[str, Any] = {}  # each method, schedule and cue, by its key
        self.files: dict[Path, Path] = {}  # the researcher's own modules
        self.method = self._build(method.algorithm, "method", "method") or self.parts.setdefault("method", Method())
        self.methods: list[Method] = self.method.methods if isinstance(self.method, Combined) else [self.method]
        self.trained_rank = self.method.trained_rank if self._overrides("trained_rank") else None
        group, name = ("schedule", schedule.name) if schedule.name else ("method", method.name)
        self.schedule = self._build(schedule.algorithm, "schedule", group) or Schedule()
        if not isinstance(self.schedule, Schedule):
            raise UserError(f"The `schedule` of {group}={name} needs the `_target_` of a Schedule subclass.")
        self.parts |= {f"cue {cue.name}": cue for cue in self.schedule.cues if cue not in self.parts.values()}
        if self.schedule.cues and not schedule.probe:
            raise UserError(f"{group}={name} has cues, so its file needs `probe: ${{probe}}`.")
        if self.schedule.needs_budget and schedule.passes is None and not schedule.match:
            raise UserError(f"{group}={name} needs a number of passes: set {group}.passes=6 or {group}.match=gate.")
        if (any(part.needs_memory for part in self.methods) or self._overrides("remember")) and not method.memory:
            raise UserError(f"method={method.name} needs a memory, and has none. {ADD_A_MEMORY}")
        if method.ema and self._overrides("weights_for"):
            raise UserError(f"method={method.name} chooses the weights that are evaluated, so ema.decay cannot apply.")
        if reason := self._why_not(adapter, shards):
            raise UserError(f"method={method.name} {reason}")
        self.label = self._label(method, schedule, adapter)

    def _why_not(self, adapter: str, shards: int) -> str | None:
        has_more = is_routed(self.method) or self._overrides("add_weights")
        if adapter == "full" and (has_more or any(part.needs_pairs for part in self.methods)):
            return NEEDS_PAIRS
        if adapter == "dora" and is_routed(self.method):
            return "weighs the pairs for each input, and DoRA's norm cannot follow that. Use adapter=lora or rslora."
        if adapter != "full" and self.trained_rank:
            return "trains factors of the backbone's own matrices. Use adapter=full."
        if shards > 1 and (self.trained_rank or any(part.needs_layers for part in self.methods)):
            return "needs whole matrices, which a sharded run does not have. Set launcher.gpus=1."
        return None

    def unknown_hooks(self) -> list[str]:
        return [text for part in self.parts.values() for text in unknown_hooks(part, self.files.values())]

    def _overrides(self, hook: str) -> bool:
        return overrides(self.method, hook)

    def _label(self, method: MethodSettings, schedule: ScheduleSettings, adapter: str) -> str:
        label = method.label or self.schedule.label or method.name
        if schedule.name:
            label = f"{method.label or method.name} + {schedule.label or self.schedule.label or schedule.name}"
        variants = list(self.schedule.variants)
        if adapter != "lora" and not self.trained_rank:
            variants.append(ADAPTER_LABELS[adapter])
        if method.memory and method.memory.rule:
            displaces = " in place of its own" if self._overrides("remember") else ""
            variants.append(f"{method.memory.rule.replace('_', '-')} memory{displaces}")
        if method.ema:
            variants.append(f"EMA {method.ema.decay:g}")
        return f"{label} ({', '.join(variants)})" if variants else label

    def _build(self, value: Any, key: str, typed_key: str) -> Any:
        """Unlike Hydra's `instantiate`, it checks each field's type, and its errors name the key as it is typed."""
        if isinstance(value, list):
            return [self._build(item, f"{key}.{at}", f"{typed_key}.{at}") for at, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        arguments = {name: self._build(item, f"{key}.{name}", f"{typed_key}.{name}") for name, item in value.items()}
        if "_target_" not in arguments:
            return arguments
        cls = locate(target := arguments.pop("_target_"))
        try:
            built = cls(**_checked(cls, arguments, typed_key))
        except (TypeError, ValueError) as error:
            raise UserError(f"{typed_key} cannot be built: {first_line(error)}.") from error
        self.files |= {} if target.startswith("cl_sweep.") else own_files(target)
        if isinstance(built, Method | Schedule | Cue) and not isinstance(built, Combined):
            self.parts[key] = built
        return built


def hyperparameters(cls: type) -> dict[str, Field[Any]]:
    """The fields of a method's or schedule's dataclass, which are also the keys of its file."""
    if "__dataclass_fields__" not in vars(cls):
        annotated = {name for name, hint in inspect.get_annotations(cls).items() if "ClassVar" not in str(hint)}
        takes_arguments = "__init__" in vars(cls) and inspect.signature(cls).parameters
        if takes_arguments or annotated & vars(cls).keys() - {*dir(Method), *dir(Schedule)}:
            raise UserError(f"{cls.__name__} has settings, but is no dataclass. Make them fields, under @dataclass.")
    return {field.name: field for field in fields(cls) if field.init} if is_dataclass(cls) else {}


def _checked(cls: Any, arguments: dict[str, Any], key: str) -> dict[str, Any]:
    """The arguments as their fields' types, so that `method.strength=high` fails before any model loads."""
    for field in fields(cls) if is_dataclass(cls) else ():
        if field.name in arguments and arguments[field.name] is not field.default:
            # One field at a time, since another's annotation may name what was imported for type checking only.
            owner = next(base for base in cls.__mro__ if field.name in inspect.get_annotations(base))
            annotation = SimpleNamespace(__annotations__={"field": field.type})
            hint = get_type_hints(annotation, vars(inspect.getmodule(owner)), include_extras=True)["field"]
            arguments[field.name] = validated(hint, arguments[field.name], f"{key}.{field.name}")
        elif field.init and field.name not in arguments and field.default is field.default_factory is MISSING:
            raise UserError(f"The key '{key}.{field.name}' is missing. Set it in the file, or give it a default.")
    return arguments
