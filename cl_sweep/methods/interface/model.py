"""The model as a method uses it. Every pass that is made through it is seeded, and counted in the run's cost."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, TypeVar, cast

from cl_sweep.data.batches import scoring_batches
from cl_sweep.data.encoding import NO_ANSWERS, Encoder, Example
from cl_sweep.errors import Diverged, UserError
from cl_sweep.methods.interface.hook_call import HookCall, UpdateHooks
from cl_sweep.methods.interface.task import Step
from cl_sweep.model.layer import NEEDS_PAIRS, FactoredLayer, Layer

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from cl_sweep.model.learner import Learner, TokenLoss
    from cl_sweep.model.lora_adapter import LoraAdapter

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
        return bool(self._adapter.backbone.config.is_encoder_decoder)

    @property
    def is_chat(self) -> bool:
        """Whether prompts go through the model's chat template."""
        return self._encoder.chat is not None

    @property
    def adapter(self) -> str:
        """lora, dora, rslora or full."""
        return self._adapter.kind

    @property
    def _pairs(self) -> "LoraAdapter":
        if not self._adapter.has_pairs:
            raise UserError(f"The method {NEEDS_PAIRS}")
        return cast("LoraAdapter", self._adapter)

    @property
    def scale(self) -> float:
        """Of each pair's product."""
        return self._pairs.scale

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
        """Each layer's A and B, or its W, as views of the weights or of a vector like them, such as a gradient."""
        return self._adapter.layers(self.weights if vector is None else vector)

    def layer(self, number: int) -> Layer:
        """One of `layers()`, quickly enough for a router."""
        return self._pairs.layer(number)

    def tensors(self, vector: "Tensor | None" = None) -> list["Tensor"]:
        """Views of all that is trained, in layers or not."""
        return self._adapter.views(self.weights if vector is None else vector)

    def set_pairs(self, A: Sequence["Tensor"] | None = None, B: Sequence["Tensor"] | None = None) -> None:
        """Each is a matrix for each layer, or None to leave those as they are."""
        weights = self.weights.detach().clone()
        for name, given in {"A": A, "B": B}.items():
            views = [getattr(layer, name) for layer in self._pairs.layers(weights)]
            if given is not None and [it.shape for it in given] != [it.shape for it in views]:
                raise UserError(f"model.set_pairs needs an {name} for each of model.layers(), in that layer's shape.")
            for view, matrix in zip(views, given or (), strict=False):
                view.copy_(matrix.detach())
        self.set_weights(weights)

    def freeze(self, *factors: str) -> None:
        """From now on, no update changes any layer's "A", or its "B". Without arguments, both train again."""
        if not {*factors} <= {"A", "B"}:
            raise UserError('model.freeze takes "A" or "B".')
        self._pairs.held = tuple(sorted({*factors}))

    def factors(self, vector: "Tensor | None" = None) -> list[FactoredLayer]:
        """For a method with `trained_rank`: each matrix W, and views of the factors U, s and V that are trained."""
        return self._factored.layers(self.weights if vector is None else vector)

    def set_factors(self, factors: Sequence[tuple["Tensor", "Tensor", "Tensor"]]) -> None:
        """Chooses the part U diag(s) Vᵀ of each matrix that is trained. The matrices stay as they are."""
        self._only_between_tasks("set_factors")
        self._factored.set_factors(factors)

    @property
    def _factored(self) -> Any:
        if not hasattr(self._adapter, "set_factors"):
            raise UserError("The backbone has factors only for a method with the hook `trained_rank`.")
        return self._adapter

    @property
    def restarts(self) -> int:
        """How often the adapter has been started anew."""
        return self._adapter.pairs_started

    @property
    def extra_weights(self) -> Mapping[str, "Tensor"]:
        """Those that the method's `add_weights` asked for. They are trained, as the end of `weights`."""
        return self._adapter.extra

    @property
    def width(self) -> int:
        return self._adapter.backbone.get_input_embeddings().embedding_dim

    def grow(self) -> None:
        """Freezes the adapter and starts a new one beside it, which changes no logit."""
        self._only_between_tasks("grow")
        self._pairs.grow(self.call.new_seed())

    def reset(self) -> None:
        """Starts the trainable pairs afresh, from the seed and the task's name; or goes back to the bare model."""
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
        """A new adapter on the bare backbone, with its own optimiser and no hooks, until the block ends."""
        call = self.call
        if call.is_step:
            raise UserError("model.scratch_adapter() belongs in begin_task, end_task or remember.")
        before = call.optimizer, call.hooks, call.updates, call.open_swaps
        with self._adapter.switched_off():
            self._adapter.reset(call.new_seed())
            call.optimizer, call.hooks, self._adapter.held = self._learner.new_optimizer(), UpdateHooks(), ()
            call.updates, call.open_swaps = [], self._adapter.swaps
            try:
                yield
            finally:
                call.optimizer, call.hooks, call.updates, call.open_swaps = before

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
    ) -> AbstractContextManager[list[tuple["Tensor", ...]]]:
        """For each layer, function(any A x) and function(its output), summed over the tokens of a gradient."""
        return self._learner.summing_outputs(function)

    def sum_over_inputs(self, examples: Iterable[Example], function: Callable[["Tensor"], "Tensor"]) -> list["Tensor"]:
        """For each layer, the sum over batches of function(x), where x has a row for each token that it reads."""
        if not (examples := list(examples)):
            raise UserError("model.sum_over_inputs needs at least one example.")
        return self._counted(partial(self._learner.sum_over_inputs, function), examples)

    @property
    def loss(self) -> "Tensor | None":
        """That of the gradient which the next update follows, without any penalty."""
        return self.call.loss

    def cross_entropy(self, logits: "Tensor", example: Example) -> "Tensor":
        """The usual loss of each answer token, for a `loss` that adds to it."""
        return self._learner.token_losses(logits, example)

    def update(self, gradient: "Tensor", lr: float | None = None) -> Step:
        """Adds the penalty's gradient, clips, and takes one optimiser step."""
        if self._adapter.swaps > self.call.open_swaps:
            raise UserError("An update inside `with model.using(...)` or weights_for would be undone. Move it outside.")
        call, hooks, lr = self.call, self.call.hooks, self.call.lr if lr is None else lr
        loss, l2 = self.trainer.update(call.loss, gradient, call.optimizer, lr, hooks.penalty, hooks.edit_gradient)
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
        hooks.after_update(gradient)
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

    def warn(self, message: str) -> None:
        """For the log, the result and the tables. A run gives each message once."""
        self.call.warnings.append(str(message))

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
        if max_new_tokens is not None and max_new_tokens < 1:
            raise UserError("model.generate needs max_new_tokens >= 1.")
        examples = [self.as_prompt(prompt, max_new_tokens) for prompt in prompts]
        return list(map(self._learner.text, self._generate_tokens(examples, temperature, top_p)))

    def answered(self, examples: Iterable[Example], temperature: float = 0.0, top_p: float = 1.0) -> list[Example]:
        """Copies whose answers are the very tokens that the model writes, with the stop token if it comes."""
        examples, stop = [self.as_prompt(example) for example in examples], self._learner.stop_token
        outputs = zip(examples, self._generate_tokens(examples, temperature, top_p), strict=True)
        return [replace(example, answer=(*tokens, stop)[: example.max_new_tokens]) for example, tokens in outputs]

    def _generate_tokens(self, examples: Sequence[Example], temperature: float, top_p: float) -> list[list[int]]:
        if not (temperature >= 0 and 0 < top_p <= 1):
            raise UserError("model.generate needs temperature >= 0 and 0 < top_p <= 1.")
        started = self._learner.clock()
        seeds = [self.call.new_seed() for _ in examples]
        outputs: dict[int, list[int]] = {}
        for rows in scoring_batches(examples, self._learner.score_tokens):
            sampling = temperature, top_p, [seeds[row] for row in rows]
            tokens = self._learner.generate_tokens([examples[row] for row in rows], *sampling)
            outputs.update(zip(rows, tokens, strict=True))
        total = sum(len(example.prompt) + len(outputs[row]) for row, example in enumerate(examples))
        self.call.count_other(total, self._learner.clock() - started)
        return [outputs[row] for row in range(len(examples))]

    def __deepcopy__(self, memo: Any) -> NoReturn:
        raise UserError("The model cannot be copied. Keep model.weights.detach().clone(), for `with model.using(...)`.")

    def as_prompt(self, prompt: Example | str, max_new_tokens: int | None = None) -> Example:
        """An example whose prompt is the whole text, uncut and in no task's template."""
        if isinstance(prompt, str):
            return self._encoder.encode_prompt(prompt, max_new_tokens or self._encoder.max_new_tokens)
        if prompt.is_raw_text:
            raise UserError(NO_ANSWERS.format(prompt.task))
        return replace(prompt, max_new_tokens=max_new_tokens or prompt.max_new_tokens)

    def _counted(self, compute: Callable[[Sequence[Example]], T], examples: Sequence[Example]) -> T:
        if not examples:
            return compute(examples)
        if (longest := max(example.length for example in examples)) > (self._encoder.context or longest):
            raise UserError(
                f"The method made an example of {longest} tokens, more than the model reads. Cut the inputs."
            )
        started = self._learner.clock()
        result = compute(examples)
        self._learner.wait()
        self.call.count_other(sum(example.length for example in examples), self._learner.clock() - started)
        return result
