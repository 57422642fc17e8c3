"""`method=ewc+mix`: several methods as one. They take turns at some hooks, and only one may have each of the others."""

from itertools import permutations

from cl_sweep.methods import Method, Model, Task, Tensor, UserError

# What a method does if it has the hook.
SINGLE_HOOKS = {
    "choose_batch": "choose the batch",
    "observe": "define the training step",
    "replay": "define a replay step",
    "remember": "choose what the memory keeps",
    "weights_for": "choose the weights that are evaluated",
    "add_weights": "add weights of their own",
    "route_tokens": "route the adapter",
    "route_examples": "route the adapter",
    "trained_rank": "train factors of the backbone",
}


def overrides(method: Method, hook: str) -> bool:
    return getattr(getattr(method, hook), "__func__", None) is not getattr(Method, hook)


def is_routed(method: Method) -> bool:
    return overrides(method, "route_tokens") or overrides(method, "route_examples")


class Combined(Method):
    def __init__(self, /, **methods: Method) -> None:
        for (name, one), (other_name, other) in permutations(methods.items(), 2):
            if reason := _conflict(name, one, other_name, other):
                raise UserError(f"{name} and {other_name} cannot be combined: {reason}.")
        # A restart comes first, so the others begin with the weights that will train. Evaluated weights are noted last.
        self.methods = sorted(methods.values(), key=lambda it: (not it.restarts_adapter, overrides(it, "weights_for")))
        for hook in SINGLE_HOOKS:
            owner = next((method for method in self.methods if overrides(method, hook)), self.methods[0])
            setattr(self, hook, getattr(owner, hook))
        self.weights_by_task = tuple(name for method in self.methods for name in method.weights_by_task)

    def begin_task(self, model: Model, task: Task) -> None:
        self._in_turn("begin_task", model, task)

    def end_task(self, model: Model, task: Task) -> None:
        self._in_turn("end_task", model, task)

    def _in_turn(self, hook: str, model: Model, task: Task) -> None:
        for method in self.methods:
            restarts = model.restarts
            getattr(method, hook)(model, task)
            if model.restarts != restarts and not method.restarts_adapter:
                name = type(method).__name__
                raise UserError(f"{name} starts the adapter anew. To combine it, give it `restarts_adapter = True`.")

    def penalty(self, model: Model, replaying: bool) -> Tensor | None:
        terms = [term for method in self.methods if (term := method.penalty(model, replaying)) is not None]
        return sum(terms[1:], start=terms[0]) if terms else None

    def edit_gradient(self, model: Model, gradient: Tensor) -> None:
        for method in self.methods:
            method.edit_gradient(model, gradient)

    def after_update(self, model: Model, gradient: Tensor, step: int, replaying: bool) -> None:
        for method in self.methods:
            method.after_update(model, gradient, step, replaying)


def _conflict(name: str, one: Method, other_name: str, other: Method) -> str | None:
    for hook, what in SINGLE_HOOKS.items():
        if overrides(one, hook) and overrides(other, hook):
            return f"both {what}"
    if one.restarts_adapter and other.restarts_adapter:
        return "both start the adapter anew for each task"
    if one.restarts_adapter and other.compares_weights:
        return f"{name} starts the adapter anew for each task, so {other_name} would compare unrelated weights"
    is_an_average = overrides(one, "weights_for") and overrides(one, "after_update")
    if is_an_average and other.compares_weights and overrides(other, "end_task"):
        return f"{name} evaluates an average over the steps, which would miss the merge of {other_name}"
    if overrides(one, "trained_rank") and (other.needs_pairs or other.needs_layers):
        return f"{name} trains factors of the backbone, and {other_name} needs other matrices"
    if is_routed(one) and (is_routed(other) or other.restarts_adapter or other.needs_layers):
        return f"the router of {name} has a part in each layer, of which {other_name} knows nothing"
    return None
