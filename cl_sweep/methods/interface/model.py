"""The model as a method uses it. Every pass that is made through it is seeded, and counted in the run's cost."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, TypeVar

from cl_sweep.data.batches import scoring_batches
from cl_sweep.data.encoding import Encoder, Example
from cl_sweep.errors import Diverged, UserError
from cl_sweep.methods.interface.hook_call import HookCall
from cl_sweep.methods.interface.task import Step
from cl_sweep.model.layer import Layer

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from cl_sweep.model.learner import Learner, TokenLoss

T = TypeVar("T")
# A vector like the trainable weights, or an (A, B) of any rank for each layer, in place of the whole adapter.
Weights: TypeAlias = "Tensor | list[tuple[Tensor, Tensor]]"


class Model:
    call: HookCall  # the run sets it before each hook

    def __init__(self, learner: "Learner", encoder: Encoder) -> None:
        self._learner, self._adapter, self._encoder = learner, learner.adapter, encoder
        # It computes gradients and updates. While a first task is shared, another object takes its place.
        self.trainer: Any = learner

    @property
    def device(self) -> "torch.device":
        return self._learner.device

    @property
    def is_encoder_decoder(self) -> bool:
        """Then `generate` answers a text, and does not continue it."""
        return bool(self._adapter.model.config.is_encoder_decoder)

    @property
    def weights(self) -> "Tensor":
        """All trainable weights as one live vector. `.detach().clone()` keeps a copy."""
        return self._adapter.weights

    @weights.setter
    def weights(self, weights: "Tensor") -> None:
        self.set_weights(weights)

    def set_weights(self, weights: "Tensor") -> None:
        self._adapter.set_weights(weights)

    def layers(self, vector: "Tensor | None" = None) -> list[Layer]:
        """Each layer's A and B, as views of the weights or of a vector like them, such as a gradient."""
        return self._adapter.layers(self.weights if vector is None else vector)

    @property
    def extra_weights(self) -> Mapping[str, "Tensor"]:
        """Those that the method's `add_weights` asked for. They are trained, as the end of `weights`."""
        return self._adapter.extra

    @property
    def width(self) -> int:
        return self._adapter.model.get_input_embeddings().embedding_dim

    def grow(self) -> None:
        """Freezes the adapter and starts a new one beside it, which changes no logit."""
        self._only_between_tasks("grow")
        self._adapter.grow(self.call.new_seed())

    def reset(self) -> None:
        """Starts the trainable pairs afresh, from the seed and the task's name."""
        self._only_between_tasks("reset")
        self._adapter.reset(self.call.new_seed())

    def _only_between_tasks(self, name: str) -> None:
        if self.call.kind not in ("begin_task", "end_task"):
            raise UserError(f"model.{name}() belongs in begin_task or end_task, since each task has a new optimiser.")

    def using(self, weights: Weights) -> AbstractContextManager[None]:
        """Other weights inside a `with` block. The present ones come back exactly."""
        return self._adapter.using(self._adapter.snapshot(weights))

    @contextmanager
    def scratch_adapter(self) -> Iterator[None]:
        """A new adapter on the bare backbone, with its own optimiser and no penalty, until the block ends."""
        call = self.call
        if call.is_step:
            raise UserError("model.scratch_adapter() belongs in begin_task, end_task or remember.")
        before = call.optimizer, call.penalty, call.updates, call.open_swaps
        with self._adapter.switched_off():
            self._adapter.reset(call.new_seed())
            call.optimizer, call.penalty = self._learner.new_optimizer(), lambda: None
            call.updates, call.open_swaps = [], self._adapter.swaps
            try:
                yield
            finally:
                call.optimizer, call.penalty, call.updates, call.open_swaps = before

    def without_adapter(self) -> AbstractContextManager[None]:
        return self._adapter.switched_off()

    def gradient(self, batch: Iterable[Example], loss: "TokenLoss | None" = None, dropout: bool = True) -> "Tensor":
        """Of the mean over the batch's answer tokens of `loss(logits, example)`, or of the cross-entropy."""
        batch, call = list(batch), self.call
        if not batch:  # such as a sample of the memory in the first task
            return self.weights.new_zeros(self.weights.shape)
        is_the_steps = call.count_gradient(batch)
        seed = call.dropout_seed if is_the_steps or call.holds_batch(batch) else call.new_seed()
        value, gradient = self.trainer.gradient(batch, seed if dropout else None, loss)
        if is_the_steps or call.loss is None:
            call.loss = value
        return gradient

    def summing_outputs(
        self, function: Callable[["Tensor"], "Tensor"]
    ) -> AbstractContextManager[list[tuple["Tensor", "Tensor"]]]:
        """For each layer, function(A x) and function(its output), summed over the tokens of the block's gradient."""
        return self._learner.summing_outputs(function)

    def cross_entropy(self, logits: "Tensor", example: Example) -> "Tensor":
        """The usual loss of each answer token, for a `loss` that adds to it."""
        return self._learner.token_losses(logits, example)

    def update(self, gradient: "Tensor", lr: float | None = None) -> Step:
        """Adds the penalty's gradient, clips, and takes one optimiser step."""
        if self._adapter.swaps > self.call.open_swaps:
            raise UserError("An update inside `with model.using(...)` or weights_for would be undone. Move it outside.")
        call = self.call
        loss, l2 = self.trainer.update(call.loss, gradient, call.optimizer, call.lr if lr is None else lr, call.penalty)
        if not (math.isfinite(loss) and math.isfinite(l2)):
            where = {"train": f"step {call.step}", "replay": f"the replay after step {call.step}"}.get(call.kind)
            what = "update" if math.isfinite(loss) else "loss"
            way_out = (
                "Try a lower train.lr"
                if gradient.isfinite().all()
                else "Nor is the gradient: check how the method computes it, or lower train.lr"
            )
            raise Diverged(f"The {what} is not finite in {where or call.kind} of {call.task.name}. {way_out}.")
        call.loss = None
        call.updates.append(Step(call.step, loss, l2))
        return call.updates[-1]

    def clipped(self, gradient: "Tensor") -> "Tensor":
        """The gradient as `update` clips it."""
        return gradient * (self._learner.train.clip / (gradient.norm() + 1e-6)).clamp(max=1)

    def log(self, **values: "float | Tensor") -> None:
        """Adds numbers to this training step's line of the trace, and to W&B."""
        if self.call.kind == "train":
            self.call.logged |= {
                name: value if isinstance(value, int | float) else value.item() for name, value in values.items()
            }

    def logits(self, examples: Iterable[Example]) -> list["Tensor"]:
        """For each example, answer tokens × vocabulary, without dropout or gradient."""
        return self._counted(self._learner.logits, list(examples))

    def features(self, examples: Iterable[Example]) -> list["Tensor"]:
        """For each example, what to keep in place of its logits: the input of the frozen head."""
        return self._counted(self._learner.features, list(examples))

    def logits_from(self, features: "Tensor") -> "Tensor":
        return self._learner.logits_from(features)

    def losses(self, examples: Iterable[Example]) -> "Tensor":
        """For each example, the mean cross-entropy of its answer, without dropout or gradient."""
        return self._counted(self._learner.losses, list(examples))

    def hidden_states(self, examples: Iterable[Example]) -> "Tensor":
        """For each example, the final hidden state at its prompt's last token."""
        return self._counted(self._learner.hidden_states, list(examples))

    def embeddings(self, example: Example) -> "Tensor":
        """The backbone's input embedding of each token of the prompt. It is a look-up, and no pass."""
        return self._learner.embeddings(example)

    def fisher(self, examples: Iterable[Example]) -> "Tensor":
        """The diagonal empirical Fisher, as a vector like the weights."""
        return self._counted(self._learner.fisher, list(examples))

    def generate(
        self,
        prompts: Iterable[Example | str],
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
    ) -> list[str]:
        """The answers to examples, or the continuations of texts. At temperature 0, decoding is greedy."""
        if isinstance(prompts, str):
            raise UserError("model.generate takes a list of texts or examples. Put brackets around a single one.")
        if not (temperature >= 0 and 0 < top_p <= 1 and (max_new_tokens is None or max_new_tokens > 0)):
            raise UserError("model.generate needs temperature >= 0, 0 < top_p <= 1 and max_new_tokens >= 1.")
        started = self._learner.clock()
        examples = [self._as_example(prompt, max_new_tokens) for prompt in prompts]
        seeds = [self.call.new_seed() for _ in examples]
        outputs: dict[int, list[int]] = {}
        for rows in scoring_batches(examples, self._learner.score_tokens):
            sampling = temperature, top_p, [seeds[row] for row in rows]
            tokens = self._learner.generate_tokens([examples[row] for row in rows], *sampling)
            outputs.update(zip(rows, tokens, strict=True))
        total = sum(len(example.prompt) + len(outputs[row]) for row, example in enumerate(examples))
        self.call.count_other(total, self._learner.clock() - started)
        return [self._learner.text(outputs[row]) for row in range(len(examples))]

    def __deepcopy__(self, memo: Any) -> NoReturn:
        raise UserError("The model cannot be copied. Keep model.weights.detach().clone(), for `with model.using(...)`.")

    def _as_example(self, prompt: Example | str, max_new_tokens: int | None) -> Example:
        if isinstance(prompt, str):
            return self._encoder.encode_prompt(prompt, max_new_tokens or self._encoder.max_new_tokens)
        return replace(prompt, max_new_tokens=max_new_tokens or prompt.max_new_tokens)

    def _counted(self, compute: Callable[[Sequence[Example]], T], examples: Sequence[Example]) -> T:
        if not examples:
            return compute(examples)
        started = self._learner.clock()
        result = compute(examples)
        self._learner.wait()
        self.call.count_other(sum(example.length for example in examples), self._learner.clock() - started)
        return result
