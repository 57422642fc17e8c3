"""One choice for each key, composed by Hydra into a config and validated into settings."""

import copy
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from pydantic import TypeAdapter, ValidationError

from cl_sweep.config.fields import describe
from cl_sweep.config.launcher import LauncherSettings
from cl_sweep.config.method import FILE_KEYS
from cl_sweep.config.run import RunSettings
from cl_sweep.data.own.stream import describe_stream
from cl_sweep.errors import UserError, did_you_mean
from cl_sweep.sweep import hydra_keys, method_files
from cl_sweep.sweep.config_files import ConfigFiles, Merged, explained
from cl_sweep.sweep.overrides import LITERAL_KEY, Choice, quoted

GROUPS = ("stream", "order", "cue", "lambda", "method", "schedule", "model", "recipe", "launcher", "experiment")
NUMBER_GROUPS = ("order", "lambda")
NEVER_GROUPS = ("seed", "output_dir", "study", "dry_run", "sweep", "tags")  # whatever folders the user has
TOP_KEYS = {*(field.name for field in fields(RunSettings)), *GROUPS, "sweep", "hydra"}
HYDRA_STREAM = re.compile(rb"^(\xef\xbb\xbf)?(defaults:|source: *(?![ '\"]*files))", re.MULTILINE)
RUN_SETTINGS = TypeAdapter(RunSettings)
LAUNCHER_KEYS = {field.name for field in fields(LauncherSettings)}
ADDABLE_GROUPS = ("launcher", *NUMBER_GROUPS)
METHODS_SECTIONS = ("method", "schedule", "cue", "lambda", "memory", "replay", "clock", "probe")
PARAMS = "hydra.sweeper.params."


@dataclass(frozen=True)
class Composed:
    config: DictConfig
    groups: tuple[str, ...]  # as Hydra was given them
    hydra: dict[str, Any]  # Hydra's own node, from the files
    hydra_settings: dict[str, Any]  # by key, what the files and the command line change in it
    unused: list[Choice]  # the `method.` and `schedule.` choices that its method and schedule have no key for
    folders_set_aside: list[str]
    was_resolved: bool  # so nothing refers to a method's own keys any more
    command: str

    @property
    def params(self) -> list[str]:
        """hydra.sweeper.params, as it would be typed."""
        settings = self.hydra_settings.items()
        return [f"{key.removeprefix(PARAMS)}={_typed(value)}" for key, value in settings if key.startswith(PARAMS)]

    def resolve(self) -> dict[str, Any]:
        config = self.config
        with explained():
            resolved = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
        for key in ("sweep", "hydra", *self._own_keys()):
            resolved.pop(key, None)
        for group in method_files.GROUPS:
            if isinstance(config.get(group), DictConfig) and not self.was_resolved:
                method_files.check_own_keys(group, OmegaConf.to_container(config[group]))
        return resolved

    def warnings(self) -> list[str]:
        found = [
            f"Your group '{key}' changes nothing, as no setting refers to it by ${{{key}.KEY}}. "
            "To set keys such as train.lr, begin its files with `# @package _global_`."
            for key, is_used in self._own_keys().items()
            if not is_used
        ]
        found += [f"{key} is set aside, as the files set output_dir or refer to it." for key in self.folders_set_aside]
        limits = {f"hydra.launcher.{name}": ours for name, ours in hydra_keys.LAUNCHER_KEYS.items()}
        idle = [key for key, unset in limits.items() if self.hydra_settings.get(key) not in (None, unset)]
        if idle and str(self.hydra_settings.get("hydra.launcher._target_")).endswith("LocalLauncher"):
            found.append(f"Runs on this machine do not heed {', '.join(idle)}. See launcher.workers and .devices.")
        return found

    def _own_keys(self) -> dict[str, bool]:
        """The user's top-level keys, and whether anything refers to each. Any other unknown key is a slip."""
        extra = [str(key) for key in self.config if key not in TOP_KEYS]
        text = str(OmegaConf.to_container(self.config)) if extra else ""
        packages = {re.split(r"[./]", group.rpartition("@")[2])[0] for group in self.hydra["runtime"]["choices"]}
        used = {key: bool(re.search(rf"\$\{{(oc\.\w+:)?\s*\.*{re.escape(key)}\b", text)) for key in extra}
        return {key: is_used for key, is_used in used.items() if is_used or key in packages}


class Composer:
    def __init__(self, config_dirs: Sequence[Path] = (), config_name: str | None = None, command: str = "") -> None:
        self.command = command
        self.files = ConfigFiles(config_dirs, config_name)
        self.options = self.files.options
        self._merged: dict[tuple[str, ...], Merged] = {}

    def compose(self, choices: Sequence[Choice], is_sweep: bool = True) -> Composed:
        for choice in choices:
            self._check_it_can_act(choice)
        choices = [plain for choice in choices for plain in self._own_stream_as_files(choice)]
        options = [choice for choice in choices if self.names_a_file(choice)]
        typed = [choice for choice in choices if choice not in options]
        groups = tuple(map(self._group_override, options))
        # Composing is slow, so it is done once for each choice of groups, and plain keys are set on a copy.
        if groups not in self._merged:
            self._merged[groups] = self._merge(groups)
        merged = self._merged[groups]
        in_files = _hydra_choices(merged, options)
        set_aside = [choice for choice in in_files if _yields_to_output_dir(choice, merged.config)]
        acting = [choice for choice in in_files if not choice.key.startswith(PARAMS) and choice not in set_aside]
        ours = hydra_keys.translated(acting, is_sweep)
        settings = {choice.key: choice.value for choice in (*in_files, *typed) if hydra_keys.is_hydras(choice.key)}
        config, unused = copy.deepcopy(merged.config), []
        with explained():
            for choice in (*ours, *hydra_keys.translated(typed, is_sweep)):
                if choice.key in NUMBER_GROUPS:
                    config[choice.key] = _order(choice) if choice.key == "order" else _lambda(choice)
                elif choice.key == "schedule":  # null, which leaves the method as it is
                    config.pop("schedule", None)
                elif not _set_key(config, choice):
                    unused.append(choice)
            keys = {choice.key for choice in typed}
            if "train.epochs" in keys and not any(key.startswith("stream.epochs") for key in keys):
                OmegaConf.update(config, "stream.epochs", None)  # or what was typed would do nothing
            if "eval.max_new_tokens" in keys and "eval.fit_answers" not in keys:
                config.eval.fit_answers = False
            config.hydra = _referable(merged.hydra, settings, choices)
        differing = [choice.key for choice in set_aside if choice.value != "${output_dir}"]
        return Composed(config, groups, merged.hydra, settings, unused, differing, self.files.is_resolved, self.command)

    def _check_it_can_act(self, choice: Choice) -> None:
        """In a config that is composed already, such as a run's, the method holds its own copy of some sections."""
        is_composed_group = self.files.is_composed and choice.key in GROUPS and choice.key not in ADDABLE_GROUPS
        if is_composed_group or (self.files.is_resolved and choice.key.partition(".")[0] in METHODS_SECTIONS):
            raise UserError(
                f"{choice.key} cannot be changed in {self.files.primary}, which is composed already. "
                "Type the run's settings, or begin a config with `defaults: [cl_sweep, _self_]`."
            )

    def names_a_file(self, choice: Choice) -> bool:
        """Hydra takes only text as a group's option, so a number is set as the one key that its file would hold."""
        if choice.key in NUMBER_GROUPS:
            return isinstance(choice.value, str) and choice.value in self.options(choice.key)
        if choice.key in GROUPS:
            return (choice.key, choice.value) != ("schedule", None)
        group = choice.key.partition("@")[0]
        if group in NEVER_GROUPS or "." in group or isinstance(choice.value, dict):
            return False
        return group.startswith("hydra/") or bool(self.options(group))

    def _own_stream_as_files(self, choice: Choice) -> list[Choice]:
        """A stream's file in a --config-dir reads as by stream.path=, unless it builds on a built-in stream."""
        if choice.key != "stream":
            return [choice]
        for folder in self.files.folders:
            path = folder / "stream" / f"{choice.value}.yaml"
            if path.is_file() and not HYDRA_STREAM.search(path.read_bytes()):
                return [Choice("", "stream", "files", "files"), Choice("", "stream.path", str(path), str(path))]
        return [choice]

    def _group_override(self, choice: Choice) -> str:
        group, options = choice.key, self.options(choice.key.partition("@")[0])
        if group in GROUPS and choice.prefix == "~":
            raise UserError(f"The group {group} cannot be left out. Choose from {', '.join(options)}.")
        if group not in GROUPS and (choice.value is None or group.startswith("hydra/")):
            return str(choice)
        is_list = isinstance(choice.value, list) and group not in GROUPS
        chosen = list(map(str, choice.value if is_list else [choice.value]))
        for option in chosen:
            if option not in options:
                raise UserError(
                    f"There is no {group}={option}.{did_you_mean(option, options)} Choose from {', '.join(options)}."
                )
        # Our own config lists each of our groups, so there a + is not needed, and is forgiven.
        prefix = choice.prefix if group not in GROUPS or self.files.has_own_primary else ""
        text = ",".join(map(quoted, chosen))
        return f"{prefix}{group}={f'[{text}]' if is_list else text}"

    def _merge(self, groups: tuple[str, ...]) -> Merged:
        merged = self.files.merge(groups)
        with explained():
            method_files.add_defaults(merged.config)
        return merged


def _hydra_choices(merged: Merged, options: Sequence[Choice]) -> list[Choice]:
    """What the files set in Hydra's node. A kind of launcher that is typed goes before theirs."""
    settings, typed = dict(merged.hydra_settings), {choice.key for choice in options}
    if "hydra/launcher" in typed:
        settings["hydra.launcher._target_"] = merged.hydra["launcher"].get("_target_")
    elif "launcher" in typed:
        settings.pop("hydra.launcher._target_", None)
    return [Choice("", key, str(value), value) for key, value in settings.items()]


def _yields_to_output_dir(choice: Choice, config: DictConfig) -> bool:
    """The first release ignored Hydra's folders, and the runs of a file that names both are in its output_dir."""
    output_dir = str(dict(config.items_ex(resolve=False)).get("output_dir"))
    is_set = output_dir != "outputs" and "${hydra" not in output_dir
    return choice.key in hydra_keys.FOLDERS.values() and (is_set or "${output_dir}" in str(choice.value))


def _referable(hydra: dict[str, Any], settings: dict[str, Any], choices: Sequence[Choice]) -> dict[str, Any]:
    """The part of Hydra's node that means something here, for ${hydra.KEY} and ${hydra:KEY}."""
    numbers = {choice.key: str(choice.value) for choice in choices if choice.key in NUMBER_GROUPS}
    return {
        "job": {"name": settings.get("hydra.job.name", hydra["job"]["name"])},
        "runtime": {"cwd": _escaped(hydra["runtime"]["cwd"]), "choices": hydra["runtime"]["choices"] | numbers},
        "run": {"dir": "${output_dir}"},
        "sweep": {"dir": "${output_dir}"},
    }


def _typed(value: Any) -> str:
    return "null" if value is None else str(value)


def validate(resolved: dict[str, Any]) -> RunSettings:
    # `cue` and `lambda` have done their work by being interpolated.
    values = {key: value for key, value in resolved.items() if key not in ("cue", "lambda", "schedule")}
    if isinstance(values.get("method"), dict):
        values["method"] = method_files.combine(values["method"], resolved.get("schedule"))
        method_files.add_options(values["method"], resolved.get("ema"))
        method_files.reset_idle_keys(values["method"])
    if isinstance(values.get("stream"), dict) and values["stream"].get("source") == "files":
        values["stream"] = describe_stream(values["stream"])
    try:
        return RUN_SETTINGS.validate_python(values)
    except ValidationError as error:
        raise UserError(describe(error)) from error


def _set_key(config: DictConfig, choice: Choice) -> bool:
    """False for a key of some other method, which a sweep over several methods may well set."""
    key, known = method_files.key_meant(config, choice.key), list(_keys(OmegaConf.to_container(config)))
    if key is None:
        return False
    key = method_files.source_of(config, key)
    section, _, name = key.rpartition(".")
    value = _escaped(choice.value) if LITERAL_KEY.fullmatch(key) and choice.value else choice.value
    if name == "_target_" and section.startswith("stream.") and section.endswith(".metric"):
        # A function of the user's own, in place of a metric's name.
        key, value = section, {name: value}
        section, _, name = key.rpartition(".")
    if section.startswith("stream.tasks.") and "stream.tasks" in known:
        # A task's name may hold dots or be a number. Its keys are checked with the stream.
        task = section.removeprefix("stream.tasks.")
        if name in (config.stream.tasks.get(task) or ()):
            del config.stream.tasks[task][name]  # a mapping cannot be merged into a name
        config.stream.tasks.merge_with({task: {name: value}})
        return True
    if key.startswith("stream.epochs.") and choice.prefix != "~":
        config.stream.merge_with({"epochs": {key.removeprefix("stream.epochs."): value}})
        return True
    # Only where something will check the name: + must not let a mistyped key through.
    may_add = section == "launcher.sbatch" or key in ("method.label", "schedule.label")
    may_add |= section == "launcher" and name in LAUNCHER_KEYS  # a site's own file may be older than the key
    may_add |= choice.prefix.startswith("+") and (
        (f"{section}._target_" in known and section != "method")
        or (section in method_files.GROUPS and name in FILE_KEYS)
    )
    if key not in known and not may_add:
        if key.startswith(("method.", "schedule.")):
            return False
        if key == "stream.path":
            raise UserError("stream.path belongs to your own tasks. Add stream=files.")
        hint = did_you_mean(key, [*known, *GROUPS]) or next(
            (f" Did you mean '{other}'?" for other in known if f".{other}".endswith(f".{name}")), ""
        )
        raise UserError(f"Unknown key '{key}'.{hint} See all keys with --cfg job.")
    if choice.prefix == "~":
        (OmegaConf.select(config, section) if section else config).pop(name, None)
    else:
        OmegaConf.update(config, key, value)
    return True


def _escaped(text: str) -> str:
    """As OmegaConf needs text in which ${ starts no reference."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _keys(node: Any, prefix: str = "") -> Iterator[str]:
    if not isinstance(node, dict):
        return
    for name, child in node.items():
        yield f"{prefix}{name}"
        yield from _keys(child, f"{prefix}{name}.")


def _number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        return math.nan


def _lambda(choice: Choice) -> float:
    number = _number(choice.value)
    if not 0 <= number < math.inf:
        raise UserError(f"lambda={choice.value} is not valid: it should be a number from 0 up, such as 0.5 or 2.")
    return int(number) if number.is_integer() else number


def _order(choice: Choice) -> int:
    number = _number(choice.value)
    if not number.is_integer() or number < 1:
        raise UserError(f"order={choice.value} is not valid: it should be a number from 1 up, or all with --multirun.")
    return int(number)
