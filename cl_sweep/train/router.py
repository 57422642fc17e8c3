"""Gives the adapter the extra weights and the gates that a method asks for."""

from functools import partial

import torch

from cl_sweep.errors import UserError
from cl_sweep.methods import Method, Model
from cl_sweep.methods.combined import overrides
from cl_sweep.model.adapter import Adapter
from cl_sweep.model.lora_adapter import LoraAdapter
from cl_sweep.seeds import derive_seed


def install_router(method: Method, model: Model, adapter: Adapter, seed: int, tasks: int) -> None:
    if not isinstance(adapter, LoraAdapter):
        return
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "extra weights"))
        if initial := method.add_weights(model, tasks):
            adapter.add_weights(initial)
    if unknown := [name for name in method.weights_by_task if name not in initial]:
        raise UserError(f"weights_by_task should list names from add_weights, and '{unknown[0]}' is none of them.")
    by_token = partial(method.route_tokens, model) if overrides(method, "route_tokens") else None
    by_example = partial(method.route_examples, model) if overrides(method, "route_examples") else None
    if by_token and by_example:
        name = type(method).__name__
        raise UserError(f"{name} has both route_tokens and route_examples. An adapter has one gate; keep one.")
    adapter.route(by_token, by_example)
