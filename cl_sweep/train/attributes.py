"""Saves and restores every attribute of a method, a schedule and its cues, so that an author cannot forget one.

What belongs to the run (the model, the memory, its tasks and examples) is stored as a reference, and comes back as the
resumed run's own. Loading builds only containers, arrays, generators, torch's layers and the plug-ins' own classes.
"""

import inspect
import io
import pickle
from dataclasses import is_dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cl_sweep.data.encoding import Example
from cl_sweep.errors import UserError, first_line
from cl_sweep.model.adapter import own_part
from cl_sweep.plugins.strategy import Strategy
from cl_sweep.replay import Schedule
from cl_sweep.store.migrate import MOVED_MODULES, todays_part
from cl_sweep.train.stages import Stages

# Any class of these modules, or of those below them.
SAFE_MODULES = (
    "collections", "datetime", "decimal", "fractions", "itertools", "pathlib", "random",
    "numpy.random", "torch.nn.modules", "torch.optim", "cl_sweep.methods", "cl_sweep.replay",
)  # fmt: skip
SAFE_NAMES = {
    "builtins": {"bool", "bytearray", "complex", "dict", "float", "frozenset", "int", "iter", "list", "object", "range"}
    | {"set", "slice", "str", "tuple"},
    "logging": {"getLogger"},
    "types": {"SimpleNamespace"},
    "numpy": {"dtype", "ndarray"},
    "numpy._core.multiarray": {"_reconstruct", "scalar"},
    "numpy.core.multiarray": {"_reconstruct", "scalar"},
    "numpy.random._pickle": {"__bit_generator_ctor", "__generator_ctor", "__randomstate_ctor"},
    "numpy.random.bit_generator": {"__pyx_unpickle_SeedSequence"},
    "torch": {"Size", "device", "bfloat16", "bool", "float16", "float32", "float64", "int32", "int64"},
    "torch._C": {"Generator"},
}


class Attributes:
    def __init__(self, strategy: Strategy, live: dict[str, Any], weights: Tensor, stages: Stages) -> None:
        self.owners = strategy.parts
        self.weights, self.stages = weights, stages
        packages = {place.parts[0] for place in strategy.files} | {type(it).__module__ for it in self.owners.values()}
        self.own_packages = {name.partition(".")[0] for name in packages} - {"cl_sweep"}
        self.live = live | self.owners | {"weights": weights}
        for key, owner in self.owners.items():
            self.live |= {f"{key} {name}": it for name, it in _attributes(owner).items() if _is_constant(it, owner)}
        for task in stages.tasks:
            self.live |= {f"task {task.index}": task, f"examples {task.index}": task.examples}
        self.examples = [task.train + task.holdout for task in stages.encoded]
        self.references: dict[int, tuple[Any, ...]] = {id(value): ("live", name) for name, value in self.live.items()}
        for column, examples in enumerate(self.examples):
            self.references |= {id(example): ("example", column, row) for row, example in enumerate(examples)}

    def dump(self, beside: Any) -> dict[str, Any]:
        """`beside` is pickled with them, since they may refer to the same objects."""
        state = {key: _attributes(owner) for key, owner in self.owners.items()}
        try:
            return self._pickled((state, beside)) | {"left_out": {}}
        except Exception:  # an object can refuse to be pickled with any error
            left_out = {key: self._drop_unsaveable(self.owners[key], values) for key, values in state.items()}
            return self._pickled((state, beside)) | {"left_out": left_out}

    def load(self, dumped: dict[str, Any]) -> Any:
        """Returns what was dumped beside them."""
        try:
            state, beside = _Unpickler(dumped, self, self.stages).load()
        except Exception as error:
            raise UserError(f"The method's state in the checkpoint cannot be restored: {first_line(error)}.") from error
        for key, values in state.items():
            owner = self.owners[todays_part(key)]
            # A field that was added since has its value from the settings.
            kept = {*values, *dumped["left_out"].get(key, ()), *getattr(owner, "__dataclass_fields__", ())}
            for name in _attributes(owner).keys() - kept:
                object.__delattr__(owner, name)
            for name, value in values.items():
                object.__setattr__(owner, name, value)
        return beside

    def _pickled(self, value: Any) -> dict[str, Any]:
        buffer = io.BytesIO()
        pickler = _Pickler(buffer, self)
        pickler.dump(value)
        dumped = {"pickle": buffer.getvalue(), "tensors": [tensor.detach() for tensor in pickler.tensors]}
        _Unpickler(dumped, self, list(self.stages)).load()  # so that it fails now, and not when the run is resumed
        return dumped

    def _drop_unsaveable(self, owner: Any, values: dict[str, Any]) -> list[str]:
        """Only a schedule with a state_dict of its own can do without one."""
        dropped = []
        for name, value in list(values.items()):
            try:
                self._pickled(value)
            except Exception as error:
                if not isinstance(owner, Schedule) or type(owner).state_dict is Schedule.state_dict:
                    raise UserError(
                        f"{type(owner).__name__}.{name} cannot be saved: {first_line(error)}.\n"
                        "Keep numbers, text, tensors, examples, containers of those, or your own classes."
                    ) from error
                dropped.append(name)
                del values[name]
        return dropped


def _attributes(owner: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(owner)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return {**(in_dict or {}), **(in_slots or {})}


def _is_constant(value: Any, owner: Any) -> bool:
    """Made again when the part is built, so a reference is enough."""
    if inspect.isroutine(value):
        # Not a method of another object, such as Random(0).random, whose state would be lost.
        bound_to = getattr(value, "__self__", None)
        return bound_to is None or bound_to is owner or isinstance(bound_to, ModuleType | type)
    is_settings = type(value).__module__.startswith("cl_sweep.config.")
    return is_settings or isinstance(value, partial | io.IOBase)


def _address(tensor: Tensor) -> int:
    return own_part(tensor).untyped_storage().data_ptr()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, run: Attributes) -> None:
        super().__init__(file, protocol=4)
        self.run = run
        self.tensors: list[Tensor] = []
        self.places: dict[int, int] = {}
        self.stage_numbers = {id(stage): number for number, stage in enumerate(run.stages)}

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if id(value) in self.run.references:
            return self.run.references[id(value)]
        if id(value) in self.stage_numbers:
            return "stage", self.stage_numbers[id(value)], value.memory, value.probes, value.budget
        if type(value) is Example:
            return "new example", vars(value)
        if isinstance(value, Tensor):
            return self._tensor(value)
        is_array = isinstance(value, np.ndarray) and self.run.weights.is_cpu
        if is_array and np.may_share_memory(value, self.run.weights.detach().numpy()):
            raise pickle.PicklingError("it is no copy, but follows the live weights; add .copy()")
        if isinstance(value, torch.device) and value == self.run.weights.device:
            return ("device",)
        return None

    def _tensor(self, tensor: Tensor) -> tuple[Any, ...]:
        weights = self.run.weights
        if tensor.layout == torch.strided and _address(tensor) == _address(weights):
            if not tensor.requires_grad:
                raise pickle.PicklingError("it is no copy, but follows the live weights; add .clone()")
            return "view", tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.requires_grad
        if not tensor.is_leaf:
            raise pickle.PicklingError("it holds a tensor that is still tied to the weights' gradient; add .detach()")
        if id(tensor) not in self.places:
            self.places[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        is_trainable = tensor.is_leaf and tensor.requires_grad
        gradient = tensor.grad if is_trainable else None
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        return "tensor", self.places[id(tensor)], tensor.device == weights.device, is_parameter, is_trainable, gradient


class _Unpickler(pickle.Unpickler):
    def __init__(self, dumped: dict[str, Any], run: Attributes, stages: list[Any]) -> None:
        super().__init__(io.BytesIO(dumped["pickle"]))
        self.run, self.stored_tensors, self.stages = run, dumped["tensors"], stages
        self.built: dict[tuple[str, int], Any] = {}  # so that two references to one thing stay one thing

    def persistent_load(self, reference: tuple[Any, ...]) -> Any:
        match reference:
            case ("live", name):
                return self.run.live[todays_part(name)]
            case ("device",):
                return self.run.weights.device
            case ("example", column, row):
                return self.run.examples[column][row]
            case ("new example", values):
                return Example(**values)
            case ("view", shape, strides, offset, requires_grad):
                view = self.run.weights.as_strided(shape, strides, offset)
                return view if requires_grad else view.detach()
            case (kind, number, *details):
                if (kind, number) not in self.built:
                    self.built[kind, number] = (self._stage if kind == "stage" else self._tensor)(number, *details)
                return self.built[kind, number]

    def _stage(self, number: int, memory: Any, probes: Any, budget: int | None) -> Any:
        self.stages[number] = replace(self.stages[number], memory=memory, probes=probes, budget=budget)
        return self.stages[number]

    def _tensor(self, number: int, on_device: bool, is_parameter: bool, is_trainable: bool, gradient: Any) -> Tensor:
        tensor = self._moved(self.stored_tensors[number]) if on_device else self.stored_tensors[number].detach()
        tensor = torch.nn.Parameter(tensor, is_trainable) if is_parameter else tensor.requires_grad_(is_trainable)
        tensor.grad = gradient
        return tensor

    def _moved(self, tensor: Tensor) -> Tensor:
        """Each storage moves as a whole, so that views of one tensor stay views of it."""
        device = self.run.weights.device
        if tensor.layout != torch.strided or not tensor.numel() or own_part(tensor) is not tensor:
            return tensor.to(device).detach()
        key = str(tensor.dtype), _address(tensor)
        if key not in self.built:
            self.built[key] = tensor.new_empty(0).set_(tensor.untyped_storage()).to(device)
        return self.built[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()

    def find_class(self, module: str, name: str) -> Any:
        if name in SAFE_NAMES.get(module, ()):
            return super().find_class(module, name)
        module = MOVED_MODULES.get(module, module)
        package = module.partition(".")[0]
        is_own = package in self.run.own_packages
        is_safe = f"{module}.".startswith(tuple(f"{safe}." for safe in SAFE_MODULES))
        if is_own or is_safe or package == "cl_sweep":
            found = super().find_class(module, name)
            # Through a module's imports, its name could lead anywhere.
            is_defined_there = getattr(found, "__module__", None) == module
            if is_defined_there and (is_own or (isinstance(found, type) and (is_safe or is_dataclass(found)))):
                return found
        raise pickle.UnpicklingError(f"a checkpoint cannot hold {module}.{name}")
