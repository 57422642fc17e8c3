"""adapter=full on several GPUs. FSDP2 shards the model, and the vector of weights is a DTensor of those shards."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map, tree_map_only

from cl_sweep.errors import UserError
from cl_sweep.model.adapter import Snapshot, own_part
from cl_sweep.model.full import FullAdapter
from cl_sweep.model.loading import DTYPES
from cl_sweep.model.targets import stack_names


class ShardedAdapter(FullAdapter):
    """The backbone comes on the host, and each process takes its shard of one block after another to its device."""

    def __init__(self, backbone: Any, precision: str, folder: Path, device: torch.device) -> None:
        self.shard, self.shards = dist.get_rank(), dist.get_world_size()
        self.mesh, self.is_between_passes = init_device_mesh(device.type, (self.shards,)), False
        # Autocast would keep a whole copy of each layer for the backward pass.
        policy = MixedPrecisionPolicy(param_dtype=DTYPES[precision], reduce_dtype=torch.float32)
        for block in (block for name in sorted(stack_names(backbone)) for block in backbone.get_submodule(name)):
            fully_shard(block, mesh=self.mesh, mp_policy=policy)
        register_fsdp_forward_method(fully_shard(backbone, mesh=self.mesh, mp_policy=policy), "generate")
        super().__init__(backbone, precision, folder)

    def _take_parameters(self) -> None:
        self.parts = list(self.backbone.parameters())
        self.sizes = [part.numel() for part in self.parts]
        # Where a matrix's rows do not divide evenly, zeros make all processes' parts of the vector equally long.
        self.own_sizes = [-(-len(part) // self.shards) * part.shape[1:].numel() for part in self.parts]
        self.weights = nn.Parameter(self._joined([part.detach() for part in self.parts]))

    def _joined(self, tensors: list[Any]) -> Tensor:
        own = [own_part(tensor).flatten() for tensor in tensors]
        padded = [pad(part, (0, size - len(part))) for part, size in zip(own, self.own_sizes, strict=True)]
        return self._as_vector(torch.cat(padded))

    def _as_vector(self, own: Tensor) -> Tensor:
        return DTensor.from_local(own, self.mesh, [Shard(0)])

    def _shard_of(self, whole: Tensor) -> Tensor:
        return distribute_tensor(whole, self.mesh, [Shard(0)], src_data_rank=None)

    def views(self, vector: Tensor) -> list[Tensor]:
        raise UserError("The method needs whole matrices, which a sharded run does not have. Set launcher.gpus=1.")

    def checked(self, vector: Any, what: str) -> Tensor:
        vector = super().checked(vector, what)
        return vector if isinstance(vector, DTensor) else self._shard_of(vector)

    @contextmanager
    def working(self) -> Iterator[None]:
        with implicit_replication(), _WholeResults(), warnings.catch_warnings():
            # These views are T5's position bias and the logits of a head with a bias, which nothing edits.
            modules = rf"\w+T5Block|{type(self.backbone).__name__}"
            warnings.filterwarnings("ignore", message=rf"FSDP2-wrapped module \(({modules})\) returned a view")
            yield

    @torch.no_grad()
    def before_passes(self) -> None:
        if self.is_between_passes:
            raise UserError("In a sharded run, a `loss` cannot make passes of its own. Make them before the gradient.")
        self.backbone.reshard()  # FSDP2 keeps what lies outside the blocks whole after a forward pass
        for part, values in zip(self.parts, own_part(self.weights).split(self.own_sizes), strict=True):
            own = own_part(part)
            own.copy_(values[: own.numel()].view_as(own))

    @contextmanager
    def pass_set_aside(self) -> Iterator[None]:
        self.is_between_passes = True  # each process is at another example now
        yield
        self.is_between_passes = False

    def zero_gradient(self) -> None:
        for part in self.parts:
            part.grad = None

    def take_gradient(self) -> Tensor:
        gradient = self._joined([torch.zeros_like(part) if part.grad is None else part.grad for part in self.parts])
        self.zero_gradient()
        return gradient.mul_(self.shards)  # FSDP2 takes the mean over the processes

    def total(self, value: Tensor) -> Tensor:
        value = value.clone()
        dist.all_reduce(value)
        return value

    def _snapshot_of(self, model: Any) -> Snapshot:
        return [self._joined([self._shard_of(weight) for weight in model.parameters()])]

    def _whole_weights(self) -> dict[str, Any]:
        whole = get_model_state_dict(self.backbone, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        # It copies a tied weight for each of its names, and each copy would be saved.
        named = list(self.backbone.named_parameters(remove_duplicate=False))
        one_name = {weight: name for name, weight in named}
        return whole | {name: whole[one_name[weight]] for name, weight in named if name in whole}

    def for_checkpoint(self, state: Any) -> Any:
        return tree_map_only(DTensor, lambda vector: {"own part": vector.to_local()}, state)

    def from_checkpoint(self, state: Any) -> Any:
        def is_vector(value: Any) -> bool:
            return isinstance(value, dict) and "own part" in value

        return tree_map(lambda it: self._as_vector(it["own part"]) if is_vector(it) else it, state, is_leaf=is_vector)


class _WholeResults(TorchFunctionMode):
    """A sum or a norm of a DTensor stays each process's own until it is asked for whole, which `item` does not do."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        return result.full_tensor() if isinstance(result, DTensor) and not result.placements[0].is_shard() else result
