"""One choice for each key, composed by Hydra into a config and validated into settings."""

import pickle
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from pydantic import TypeAdapter, ValidationError

from cl_sweep.compose import hydra_keys, method_files
from cl_sweep.compose.files import ConfigFiles, Merged, explained
from cl_sweep.compose.overrides import LITERAL_KEY, Choice, quoted
from cl_sweep.config.fields import Count, NonNegative, describe, validated
from cl_sweep.config.run import RunSettings
from cl_sweep.data.own.stream import describe_stream
from cl_sweep.errors import UserError, did_you_mean

GROUPS = (
    "stream",
    "order",
    "cue",
    "lambda",
    "method",
    "schedule",
    "model",
    "recipe",
    "adapter",
    "launcher",
    "experiment",
)
# Hydra takes only text as a group's option, so a number is set as the one key that its file would hold.
NUMBER_GROUPS = {"order": Count, "lambda": NonNegative}
NEVER_GROUPS = ("seed", "output_dir", "study", "dry_run", "sweep", "tags")  # whatever folders the user has
TOP_KEYS = {*(field.name for field in fields(RunSettings)), *GROUPS, "sweep", "hydra"}
METHODS_SECTIONS = ("method", "schedule", "cue", "lambda", "memory", "replay", "clock", "probe")
HYDRA_STREAM = re.compile(rb"^(\xef\xbb\xbf)?(defaults:|source: *(?![ '\"]*files))", re.MULTILINE)
RUN_SETTINGS = TypeAdapter(RunSettings)
PARAMS = "hydra.sweeper.params."


@dataclass(frozen=True)
class Composed:
    config: DictConfig
    groups: tuple[str, ...]  # as Hydra was given them
    hydra: dict[str, Any]  # Hydra's own node, from the files
    hydra_settings: dict[str, Any]  # by key, what the files and the command line change in it
    unused: list[Choice]  # the `method.` and `schedule.` choices that its method and schedule have no key for

    @property
    def params(self) -> list[str]:
        """hydra.sweeper.params, as it would be typed."""
        settings = {key: "null" if value is None else value for key, value in self.hydra_settings.items()}
        return [f"{key.removeprefix(PARAMS)}={value}" for key, value in settings.items() if key.startswith(PARAMS)]


class Composer:
    def __init__(self, config_dirs: Sequence[Path] = (), config_name: str | None = None, command: str = "") -> None:
        self.command = command
        self.files = ConfigFiles(config_dirs, config_name)
        self.options = self.files.options
        self.warnings: list[str] = []
        self._merged: dict[tuple[str, ...], Merged] = {}

    def compose(self, choices: Sequence[Choice], is_sweep: bool = True) -> Composed:
        choices = [plain for choice in choices for plain in self._own_stream_as_files(self._checked(choice))]
        options = [choice for choice in choices if self.names_a_file(choice)]
        typed = [choice for choice in choices if choice not in options]
        groups, merged = self._merge_methods(options)
        self.files.register_resolvers()
        in_files = _hydra_choices(merged, options)
        settings = {choice.key: choice.value for choice in (*in_files, *typed) if hydra_keys.is_hydras(choice.key)}
        ours = hydra_keys.translated([choice for choice in in_files if not choice.key.startswith(PARAMS)], is_sweep)
        config = _copied(merged.config)
        keys = {choice.key for choice in typed}
        with explained():
            plain = (*ours, *hydra_keys.translated(typed, is_sweep))
            unused = [choice for choice in plain if not _set_key(config, choice)]
            if "train.epochs" in keys and not any(key.startswith("stream.epochs") for key in keys):
                config.stream.epochs = {}  # or what was typed would do nothing
            if "eval.max_new_tokens" in keys and "eval.fit_answers" not in keys:
                config.eval.fit_answers = False
            config.hydra = _referable(merged.hydra, settings, choices)
        return Composed(config, groups, merged.hydra, settings, unused)

    def _merge_methods(self, options: Sequence[Choice]) -> tuple[tuple[str, ...], Merged]:
        """Hydra composes each method of a combination by itself, with any adapter that one of their files names."""
        method = next((choice for choice in options if choice.key == "method"), None)
        names = str(method.value).split("+") if method and method.value not in self.options("method") else []
        if len(set(names)) < len(names):
            raise UserError(f"{method} names a method twice.")
        variants = [[replace(it, value=name) if it is method else it for it in options] for name in sorted(names)]
        merges = [self._merge(variant) for variant in variants or [list(options)]]
        (groups, first), files = merges[0], [merged.config.method for _, merged in merges]
        wanted = next((file.adapter for file in files if isinstance(file, DictConfig) and "adapter" in file), None)
        if wanted not in (None, first.config.adapter) and all(choice.key != "adapter" for choice in options):
            return self._merge_methods([*options, Choice.of("adapter", wanted)])
        if len(merges) == 1:
            return groups, first
        configs: list[Any] = [OmegaConf.to_container(merged.config) for _, merged in merges]
        node = method_files.combination(
            {name: it.pop("method") for name, it in zip(sorted(names), configs, strict=True)}
        )
        if any(config != configs[0] for config in configs):
            raise UserError(f"{method} cannot be combined, as one of its files also sets keys outside `method`.")
        config = _copied(first.config)
        config.method = node
        return groups, replace(first, config=config)

    def _merge(self, options: Sequence[Choice]) -> tuple[tuple[str, ...], Merged]:
        """Composing is slow, so it is done once for each choice of groups, and plain keys are set on a copy."""
        groups = tuple(map(self._group_override, options))
        if groups not in self._merged:
            self._merged[groups] = self.files.merge(groups)
        return groups, self._merged[groups]

    def resolve(self, composed: Composed) -> dict[str, Any]:
        """Without the user's own groups and top-level keys, which have done their work by being referred to."""
        with explained():
            resolved: Any = OmegaConf.to_container(composed.config, resolve=True, throw_on_missing=True)
        written: Any = OmegaConf.to_container(composed.config)
        packages = {re.split(r"[./]", group.rpartition("@")[2])[0] for group in composed.hydra["runtime"]["choices"]}
        for key in map(str, written.keys() - TOP_KEYS):
            if re.search(rf"\$\{{(oc\.\w+:)?\s*\.*{re.escape(key)}\b", str(written)):
                del resolved[key]
            elif key in packages:
                del resolved[key]
                self.warnings.append(
                    f"Your group '{key}' changes nothing, as no setting refers to it by ${{{key}.KEY}}. "
                    "To set keys such as train.lr, begin its files with `# @package _global_`."
                )
        for group in method_files.GROUPS:
            if isinstance(written.get(group), dict) and not self.files.is_resolved:
                method_files.check_own_keys(group, written[group])
        return {key: value for key, value in resolved.items() if key not in ("sweep", "hydra")}

    def names_a_file(self, choice: Choice) -> bool:
        if choice.key in NUMBER_GROUPS:
            return isinstance(choice.value, str) and choice.value in self.options(choice.key)
        if choice.key in GROUPS:
            return (choice.key, choice.value) != ("schedule", None)
        group = choice.key.partition("@")[0]
        if group in NEVER_GROUPS or "." in group or isinstance(choice.value, dict):
            return False
        return group.startswith("hydra/") or bool(self.options(group))

    def _checked(self, choice: Choice) -> Choice:
        """In a config that is composed already, such as a run's, the method holds its own copy of some sections."""
        is_fixed_group = self.files.is_composed and choice.key in {*GROUPS} - {"launcher", *NUMBER_GROUPS}
        if is_fixed_group or (self.files.is_resolved and choice.key.partition(".")[0] in METHODS_SECTIONS):
            raise UserError(
                f"{choice.key} cannot be changed in {self.files.primary}, which is composed already. "
                "Type the run's settings, or begin a config with `defaults: [cl_sweep, _self_]`."
            )
        return choice

    def _own_stream_as_files(self, choice: Choice) -> list[Choice]:
        """A stream's file in a --config-dir reads as by stream.path=, unless it builds on a built-in stream."""
        for folder in self.files.folders if choice.key == "stream" else ():
            path = folder / "stream" / f"{choice.value}.yaml"
            if path.is_file() and not HYDRA_STREAM.search(path.read_bytes()):
                return [Choice.of("stream", "files"), Choice.of("stream.path", str(path))]
        return [choice]

    def _group_override(self, choice: Choice) -> str:
        group, options = choice.key, self.options(choice.key.partition("@")[0])
        if group in GROUPS and choice.prefix == "~":
            raise UserError(f"The group {group} cannot be left out. Choose from {', '.join(options)}.")
        if group not in GROUPS and (not isinstance(choice.value, str) or group.startswith("hydra/")):
            return str(choice)
        if (option := str(choice.value)) not in options:
            raise UserError(
                f"There is no {group}={option}.{did_you_mean(option, options)} Choose from {', '.join(options)}."
            )
        # Our own config lists each of our groups, so there a + is not needed, and is forgiven.
        prefix = choice.prefix if group not in GROUPS or self.files.has_own_primary else ""
        return f"{prefix}{group}={quoted(option)}"


def validate(resolved: dict[str, Any]) -> RunSettings:
    # `cue` and `lambda` have done their work by being interpolated.
    values = {key: value for key, value in resolved.items() if key not in ("cue", "lambda")}
    if isinstance(values.get("method"), dict):
        values["method"], values["schedule"] = method_files.combine(resolved)
    if isinstance(values.get("stream"), dict) and values["stream"].get("source") == "files":
        values["stream"] = describe_stream(values["stream"])
    try:
        return RUN_SETTINGS.validate_python(values)
    except ValidationError as error:
        raise UserError(describe(error)) from error


def _copied(config: DictConfig) -> DictConfig:
    return pickle.loads(pickle.dumps(config))  # three times as quick as a deepcopy


def _hydra_choices(merged: Merged, options: Sequence[Choice]) -> list[Choice]:
    """What the files set in Hydra's node. A typed launcher goes before theirs, and an output_dir before its folders."""
    settings, typed = dict(merged.hydra_settings), {choice.key for choice in options}
    if "hydra/launcher" in typed:
        settings["hydra.launcher._target_"] = merged.hydra["launcher"].get("_target_")
    elif "launcher" in typed:
        settings.pop("hydra.launcher._target_", None)
    output_dir = str(dict(merged.config.items_ex(resolve=False))["output_dir"])
    for key in hydra_keys.FOLDERS.values():
        if (output_dir != "outputs" and "${hydra" not in output_dir) or "${output_dir}" in str(settings.get(key)):
            settings.pop(key, None)
    return [Choice.of(key, value) for key, value in settings.items()]


def _referable(hydra: dict[str, Any], settings: dict[str, Any], choices: Sequence[Choice]) -> dict[str, Any]:
    """The part of Hydra's node that means something here, for ${hydra.KEY} and ${hydra:KEY}."""
    numbers = {choice.key: str(choice.value) for choice in choices if choice.key in NUMBER_GROUPS}
    return {
        "job": {"name": settings.get("hydra.job.name", hydra["job"]["name"])},
        "runtime": {"cwd": _escaped(hydra["runtime"]["cwd"]), "choices": hydra["runtime"]["choices"] | numbers},
        "run": {"dir": "${output_dir}"},
        "sweep": {"dir": "${output_dir}"},
    }


def _set_key(config: DictConfig, choice: Choice) -> bool:
    """False for a key of some other method, which a sweep over several methods may well set."""
    if (key := method_files.key_meant(config, choice.key)) is None:
        return False
    # Listing all keys is slow, and only those of a method or a schedule can stand for another section's.
    group = key.partition(".")[0]
    written = _written(config, only=None if group in method_files.GROUPS else group)
    key = _source_of(key, written)
    value = _escaped(choice.value) if LITERAL_KEY.fullmatch(key) and choice.value else choice.value
    if key in NUMBER_GROUPS:
        value = validated(NUMBER_GROUPS[key], value, key)
    elif key.startswith("stream.") and key.endswith(".metric._target_"):  # a function in place of a metric's name
        key, value = key.removesuffix("._target_"), {"_target_": value}
    section, _, name = key.rpartition(".")
    # A task's name may hold dots or be a number. Its keys are checked with the stream.
    if section.startswith("stream.tasks.") and "stream.tasks" in written:
        task = section.removeprefix("stream.tasks.")
        if name in (config.stream.tasks.get(task) or ()):
            del config.stream.tasks[task][name]  # a mapping cannot be merged into a name
        config.stream.tasks.merge_with({task: {name: value}})
    elif key.startswith("stream.epochs.") and choice.prefix != "~":
        config.stream.merge_with({"epochs": {key.removeprefix("stream.epochs."): value}})
    elif key not in written and not _may_add(key, choice.prefix, written):
        if key.startswith(("method.", "schedule.")):
            return False
        if key == "stream.path":
            raise UserError("stream.path belongs to your own tasks. Add stream=files.")
        known = _written(config)
        namesakes = [f" Did you mean '{other}'?" for other in known if f".{other}".endswith(f".{name}")]
        hint = did_you_mean(key, [*known, *GROUPS]) or next(iter(namesakes), "")
        raise UserError(f"Unknown key '{key}'.{hint} See all keys with --cfg job.")
    elif choice.prefix == "~" or key == "schedule":  # schedule=null leaves the method as it is
        (OmegaConf.select(config, section) if section else config).pop(name, None)
    else:
        OmegaConf.update(config, key, value)
    return True


def _may_add(key: str, prefix: str, written: dict[str, Any]) -> bool:
    """Only where something will check the name: + must not let a mistyped key through."""
    section, _, name = key.rpartition(".")
    if section == "launcher.sbatch" or key in ("schedule", "method.label", "schedule.label", *NUMBER_GROUPS):
        return True
    if section not in method_files.GROUPS:
        return prefix.startswith("+") and f"{section}._target_" in written
    # A built-in file lists its budget if its schedule spends one.
    target = written.get(f"{section}.schedule._target_") or written.get(f"{section}._target_") or "cl_sweep."
    is_idle = name in ("passes", "match") and str(target).startswith("cl_sweep.")
    return prefix.startswith("+") and name in method_files.FILE_KEYS and not is_idle


def _source_of(key: str, written: dict[str, Any]) -> str:
    """A nested key that only repeats another sets that one, so that the config holds one value and not two."""
    group, reference = key.partition(".")[0], re.fullmatch(r"\$\{(\.*)([\w.]+)\}", str(written.get(key)))
    if group not in method_files.GROUPS or key.count(".") < 2 or not reference:
        return key
    source = ".".join([*key.split(".")[: -len(reference[1])], reference[2]])
    return key if isinstance(written.get(source), dict) or str(written[group]).count(reference[0]) > 1 else source


def _escaped(text: str) -> str:
    """As OmegaConf needs text in which ${ starts no reference."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _written(config: DictConfig, only: str | None = None) -> dict[str, Any]:
    sections = ((name, it) for name, it in config.items_ex(resolve=False) if only in (None, name))
    return dict(_keys({name: OmegaConf.to_container(it) if OmegaConf.is_config(it) else it for name, it in sections}))


def _keys(node: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every key at any depth, with its value as it is written."""
    for name, child in node.items() if isinstance(node, dict) else ():
        yield f"{prefix}{name}", child
        yield from _keys(child, f"{prefix}{name}.")
