"""Short timings of a model on a device. They are kept in the cache, for estimates."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from cl_sweep.files import read_note, write_json
from cl_sweep.provenance import code_version
from cl_sweep.store.identity import digest
from cl_sweep.store.planned import PlannedRun


@dataclass(frozen=True)
class Line:
    """The time of a call to the model, by the tokens in it."""

    per_call: float
    per_token: float

    def seconds(self, calls: float, tokens: float) -> float:
        return calls * self.per_call + tokens * self.per_token


@dataclass(frozen=True)
class Pace:
    training: Line  # a step
    reading: Line  # a pass without a gradient
    decoding: Line  # one more token for each row of a batch
    score_tokens: int  # in a batch of evaluation
    shares_instructions: bool  # whether a batch computes its instruction once


@dataclass(frozen=True)
class FrozenCache:
    """What it takes, for each token, to cache the output of the layers below lora.layers."""

    seconds: float
    trained_bytes: float
    scored_bytes: float


@dataclass(frozen=True)
class Timing:
    pace: Pace
    device: str
    threads: int
    taken_at: float
    loading_seconds: float
    trainable_weights: int
    # Memory is the GPU's, if there is one.
    is_on_gpu: bool
    idle_bytes: int
    peak_bytes: int
    peak_tokens: int  # of the training batch that took it
    total_bytes: int
    frozen: FrozenCache | None = None


TIMING = TypeAdapter(Timing)


def timing_key(run: PlannedRun) -> str:
    """The same for runs that differ in nothing that bears on the model's size or its arithmetic."""
    settings = run.settings
    sizes = settings.train.batch_size, settings.data.max_input_tokens, settings.eval.max_new_tokens
    compute = replace(settings.compute, reuse_first_task=True)
    return digest([run.identity["model"], settings.model.path, asdict(settings.lora), asdict(compute), sizes])


def write_timing(run: PlannedRun, place: str, timing: Timing) -> None:
    write_json(_folder(run) / f"{digest(place)}.json", asdict(timing))


def timing_at(run: PlannedRun, place: str) -> Timing | None:
    return _read(_folder(run) / f"{digest(place)}.json")


def timing_on(run: PlannedRun, device: str, threads: int) -> Timing | None:
    """The latest on such a device, wherever it was."""
    found = [timing for timing in map(_read, _folder(run).glob("*.json")) if timing and timing.device == device]
    fitting = [timing for timing in found if timing.is_on_gpu or timing.threads == threads]
    return max(fitting, key=lambda timing: timing.taken_at, default=None)


def _folder(run: PlannedRun) -> Path:
    return run.settings.data.cache / "timings" / digest([timing_key(run), code_version()])


def _read(path: Path) -> Timing | None:
    try:
        return TIMING.validate_python(read_note(path))
    except ValidationError:
        return None
