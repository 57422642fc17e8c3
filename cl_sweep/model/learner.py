"""The arithmetic on the model: gradients, optimiser steps, generation and probes. It knows no task or method."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, kl_div

from cl_sweep.config.run import ComputeSettings, TrainSettings
from cl_sweep.data.encoding import Example, output_text
from cl_sweep.errors import UserError
from cl_sweep.model.adapter import Adapter
from cl_sweep.model.decoder import why_not_packed
from cl_sweep.model.device import gpu_kernels
from cl_sweep.model.engine import Engine, Layout, greedy, teacher_forced
from cl_sweep.model.kernels import Kernels
from cl_sweep.model.loading import DTYPES
from cl_sweep.model.outputs import OutputSums
from cl_sweep.model.packed import PackedEngine
from cl_sweep.model.packing import pack, padded_size, to_device
from cl_sweep.model.plain import PlainEngine
from cl_sweep.model.sampling import Sampling
from cl_sweep.model.seq2seq import Seq2SeqEngine
from cl_sweep.model.splitting import Splitter

TokenLoss = Callable[[Tensor, Example], Tensor]  # an example's logits, to a loss for each answer token

SCORE_TOKENS = {"cpu": 4096, "cuda": 65536}
MAX_LR = torch.finfo(torch.float32).max / 10  # Adam's first step divides it by 1 - 0.9


@dataclass(frozen=True)
class Probed:
    """For each probe: its states at the gold answer's positions and, if asked for, its greedy output."""

    hidden: list[Tensor]
    features: list[Tensor]
    outputs: list[str]


@dataclass(frozen=True)
class Measures:
    """For each probe, averaged over its gold answer's positions."""

    loss: list[float]
    entropy: list[float]
    kl: list[float]  # KL(snapshot ‖ now) of the next token


def why_plain(compute: ComputeSettings, config: Any) -> str | None:
    """None if the fast path is taken."""
    return "compute.path=plain" if compute.path == "plain" else why_not_packed(config)


class Learner:
    def __init__(self, adapter: Adapter, tokenizer: Any, train: TrainSettings, compute: ComputeSettings) -> None:
        self.adapter = adapter
        self.tokenizer = tokenizer
        self.train = train
        self.compute = compute
        self.device = adapter.weights.device
        self.output_sums: OutputSums | None = None
        self.warnings: list[str] = []  # about the model's files
        self.score_tokens = compute.score_tokens or SCORE_TOKENS[self.device.type]

        model = adapter.model.get_base_model()
        self.precision = next(name for name, dtype in DTYPES.items() if dtype == model.dtype)
        self.why_plain = why_plain(compute, model.config)
        self.engine: Engine
        if self.why_plain:
            plain = Seq2SeqEngine if model.config.is_encoder_decoder else PlainEngine
            self.engine = plain(model, tokenizer.eos_token_id, adapter.router, compute.gradient_checkpointing)
            if model.config.is_encoder_decoder and compute.path == "auto":
                Kernels(model).install(model)
        else:
            self.engine = PackedEngine(adapter, tokenizer.eos_token_id, compute)
        self.splitter = Splitter(self.engine.release)

    @property
    def weights(self) -> Tensor:
        """All trainable weights, as one vector."""
        return self.adapter.weights

    @property
    def stop_token(self) -> int:
        return self.engine.eos

    @stop_token.setter
    def stop_token(self, token: int) -> None:
        self.engine.eos = token

    @property
    def cache_seconds(self) -> float:
        return self.engine.frozen.seconds if isinstance(self.engine, PackedEngine) and self.engine.frozen else 0.0

    def clock(self) -> float:
        """It stands still while the cache of frozen blocks is filled, which falls to whichever run comes first."""
        return time.perf_counter() - self.cache_seconds

    def kernels(self) -> AbstractContextManager[None]:
        """For all work on the model. A CPU's kernels are deterministic as they are."""
        return gpu_kernels(self.compute.deterministic) if self.device.type == "cuda" else nullcontext()

    def set_weights(self, weights: Tensor) -> None:
        self.adapter.set_weights(weights)

    def new_optimizer(self) -> torch.optim.Optimizer:
        betas = (0.9, self.train.beta2)
        return torch.optim.AdamW([self.weights], betas=betas, weight_decay=self.train.weight_decay, foreach=False)

    def gradient(
        self, batch: Sequence[Example], dropout_seed: int | None, loss: TokenLoss | None = None
    ) -> tuple[Tensor, Tensor]:
        """The loss, and its gradient as a vector of its own."""
        return self.accumulate_gradient(batch, dropout_seed, loss), self.adapter.gradient.clone()

    @torch.enable_grad()
    def update(
        self,
        loss: Tensor | None,
        gradient: Tensor,
        optimizer: torch.optim.Optimizer,
        lr: float,
        penalty: Callable[[], Tensor | None] = lambda: None,
    ) -> tuple[float, float]:
        """One optimiser step. Returns the loss, with any penalty, and the step's Euclidean length."""
        extra = penalty()
        self.adapter.gradient.copy_(self.adapter.checked(gradient, "a gradient"))
        if loss is None:
            loss = self.weights.new_zeros(())
        if extra is not None:
            if not (isinstance(extra, Tensor) and extra.numel() == 1):
                raise UserError("A penalty should be a tensor of one number, or None where there is none.")
            if not extra.requires_grad:
                raise UserError(
                    "The penalty has no gradient. Compute it from the live weights, model.weights or model.layers(); "
                    "a loss on examples belongs in `observe`."
                )
            extra.backward()
            loss = loss + extra.detach().reshape(())
        torch.nn.utils.clip_grad_norm_([self.weights], self.train.clip)
        before = self.weights.detach().clone()
        # torch refuses a step beyond float32. This one is let through, to be reported as not finite.
        optimizer.param_groups[0]["lr"] = lr if lr < MAX_LR else float("inf")
        optimizer.step()
        # Summed in float64: in float32, a CPU's norm of a million weights is off in the fifth digit.
        l2 = torch.linalg.vector_norm(self.weights.detach() - before, dtype=torch.float64)
        loss_value, l2_value = torch.stack([loss.double(), l2]).tolist()  # the step's one wait for the device
        return loss_value, l2_value

    @torch.enable_grad()
    def accumulate_gradient(
        self, batch: Sequence[Example], dropout_seed: int | None, loss: TokenLoss | None = None
    ) -> Tensor:
        """Leaves the gradient of the mean loss over all answer tokens in the adapter, however the batch is split."""
        whole = pack([teacher_forced(example) for example in batch], [example.shared for example in batch])
        target_count = sum(len(example.answer) for example in batch)

        def backward(rows: range) -> Tensor:
            part = [batch[row] for row in rows]
            layout = self.engine.layout(part)
            if dropout_seed is not None:
                self._draw_masks(dropout_seed, whole, rows, layout)
            with self.output_sums.of_pass(layout) if self.output_sums else nullcontext():
                logits = self.engine.answer_logits(part, layout).float()
            if loss is None:
                total = cross_entropy(logits, self._targets(part), reduction="sum")
            else:
                with self.adapter.pass_set_aside():  # `loss` may make a pass of its own
                    total = self._sum_of(loss, logits, part)
            share = total / target_count
            share.backward()
            return share.detach()

        def reset() -> None:
            self.adapter.gradient.zero_()
            if self.output_sums:
                self.output_sums.reset()

        try:
            losses = self.splitter.in_parts("train", batch, backward, self.compute.micro_batch_size, reset)
        finally:
            self.adapter.masks.use(None)
        return torch.stack(losses).sum()

    @contextmanager
    def summing_outputs(self, function: Callable[[Tensor], Tensor]) -> Iterator[list[tuple[Tensor, Tensor]]]:
        self.output_sums, self.engine.has_hooks = OutputSums(self.adapter, function), True
        try:
            yield self.output_sums.sums
        finally:
            self.output_sums, self.engine.has_hooks = None, False

    def _sum_of(self, loss: TokenLoss, logits: Tensor, part: Sequence[Example]) -> Tensor:
        pieces = logits.split([len(example.answer) for example in part])
        per_token = [loss(piece, example) for piece, example in zip(pieces, part, strict=True)]
        for values, example in zip(per_token, part, strict=True):
            # A single number could be a sum or a mean, which weigh examples differently.
            if not isinstance(values, Tensor) or values.shape != (len(example.answer),):
                raise UserError(
                    "The `loss` of model.gradient should return a tensor with one number for each answer token. "
                    "Reduce over the vocabulary only, as in .mean(-1)."
                )
        return torch.cat(per_token).sum()

    def token_losses(self, logits: Tensor, example: Example) -> Tensor:
        return cross_entropy(logits, self._targets([example]), reduction="none")

    def fisher(self, examples: Sequence[Example]) -> Tensor:
        """The diagonal empirical Fisher: the mean squared gradient of each answer's log-likelihood, without dropout."""
        total = torch.zeros_like(self.adapter.gradient)
        for example in examples:
            self.accumulate_gradient([example], dropout_seed=None)
            total += (self.adapter.gradient * len(example.answer)) ** 2
        return total / len(examples)

    @torch.no_grad()
    def logits(self, examples: Sequence[Example]) -> list[Tensor]:
        """For each example, the fp32 logits that predict its answer tokens."""
        return self._from_logits(examples, lambda logits, example: logits.clone())

    @torch.no_grad()
    def features(self, examples: Sequence[Example]) -> list[Tensor]:
        """For each example, the least from which `logits_from` gives its logits."""
        return self._by_example(examples, self.engine.head_inputs, lambda features, example: features.clone())

    @torch.no_grad()
    def logits_from(self, features: Tensor) -> Tensor:
        """Logits pass as they are."""
        head = self.adapter.model.get_output_embeddings()
        return (features if features.shape[-1] == len(head.weight) else head(features)).float()

    @torch.no_grad()
    def losses(self, examples: Sequence[Example]) -> Tensor:
        means = self._from_logits(examples, lambda logits, example: self.token_losses(logits, example).mean())
        return torch.stack(means) if means else self.weights.new_empty(0)

    @torch.no_grad()
    def hidden_states(self, examples: Sequence[Example]) -> Tensor:
        """The final hidden state at each prompt's last token."""
        size = self.train.batch_size
        probed = [self.probe(examples[at : at + size], generate=False) for at in range(0, len(examples), size)]
        return torch.stack([states[0].float() for part in probed for states in part.hidden])

    def embeddings(self, example: Example) -> Tensor:
        return self.adapter.model.get_input_embeddings()(to_device(np.array(example.prompt), self.device)).float()

    def _from_logits(self, examples: Sequence[Example], take: TokenLoss) -> list[Tensor]:
        engine = self.engine
        return self._by_example(examples, lambda part: engine.answer_logits(part, engine.layout(part)).float(), take)

    def _by_example(
        self, examples: Sequence[Example], compute: Callable[[Sequence[Example]], Tensor], take: TokenLoss
    ) -> list[Tensor]:
        def forward(rows: range) -> list[Tensor]:
            part = [examples[row] for row in rows]
            return list(map(take, compute(part).split([len(example.answer) for example in part]), part))

        size = self.compute.micro_batch_size or self.train.batch_size
        return [value for part in self.splitter.in_parts("forward", examples, forward, size) for value in part]

    def generate(self, batch: Sequence[Example]) -> list[str]:
        return [self.text(tokens) for tokens in self.generate_tokens(batch)]

    @torch.no_grad()
    def generate_tokens(self, batch: Sequence[Example], sampling: Sampling | None = None) -> list[list[int]]:
        def decode(rows: range) -> list[list[int]]:
            choose = sampling.chooser(rows) if sampling else greedy
            return self.engine.generate([batch[row] for row in rows], choose)

        return [tokens for part in self.splitter.in_parts("decode", batch, decode) for tokens in part]

    @torch.no_grad()
    def probe(self, batch: Sequence[Example], generate: bool) -> Probed:
        kind = "decode" if generate else "forward"
        parts = self.splitter.in_parts(
            kind, batch, lambda rows: self.engine.probe([batch[at] for at in rows], generate)
        )
        lengths = [len(example.answer) for example in batch]
        return Probed(
            hidden=list(torch.cat([states.hidden for states, _ in parts]).split(lengths)),
            features=list(torch.cat([states.features for states, _ in parts]).split(lengths)),
            outputs=[self.text(tokens) for _, outputs in parts for tokens in outputs],
        )

    @torch.no_grad()
    def measure(self, batch: Sequence[Example], features: Sequence[Tensor], snapshot: Sequence[Tensor]) -> Measures:
        """`snapshot` holds earlier features of the batch's first few examples, or of none."""
        lengths = [len(example.answer) for example in batch]
        # In fp32: rounding logits to bf16 would by itself look like drift.
        logits = self.engine.logits(torch.cat([part.to(self.device).float() for part in (*features, *snapshot)]))
        now, before = logits.log_softmax(-1).tensor_split([sum(lengths)])
        loss = -now.gather(1, self._targets(batch)[:, None])[:, 0]
        entropy = torch.special.entr(now.exp()).sum(-1)
        kl = kl_div(now[: len(before)], before, log_target=True, reduction="none").sum(-1)
        # One copy, and so one wait for the device.
        pieces = torch.cat([loss, entropy, kl]).cpu().split([*lengths, *lengths, *lengths[: len(snapshot)]])
        means, count = [piece.mean().item() for piece in pieces], len(batch)
        return Measures(loss=means[:count], entropy=means[count : 2 * count], kl=means[2 * count :])

    def wait(self) -> None:
        """Until a GPU has done its queued work, so that the work can be timed."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def distance(self, before: Sequence[Tensor], now: Sequence[Tensor]) -> float:
        difference = torch.cat(list(now)).float() - torch.cat(list(before)).to(self.device).float()
        return torch.linalg.vector_norm(difference, dtype=torch.float64).item()

    def _targets(self, batch: Sequence[Example]) -> Tensor:
        return to_device(np.concatenate([example.answer for example in batch]), self.device)

    def _draw_masks(self, seed: int, whole: Layout, rows: range, layout: Layout) -> None:
        """Each token of a part's layout gets the masks that it has in the whole batch."""
        count = padded_size(len(whole.tokens), self.device)

        def places_in_whole(side: Layout, from_the_end: bool) -> np.ndarray:
            places = np.arange(len(side.tokens)) % count  # for padding, any will do
            for row, slots in zip(rows, side.slots, strict=True):
                places[slots] = whole.slots[row][-len(slots) :] if from_the_end else whole.slots[row][: len(slots)]
            return places

        places = places_in_whole(layout, from_the_end=True)
        if not layout.source and np.array_equal(places, np.arange(count)):
            self.adapter.masks.draw(seed, count, None)
            return
        own = to_device(places, self.device)
        of_source = to_device(places_in_whole(layout.source, from_the_end=False), self.device) if layout.source else own
        self.adapter.masks.draw(seed, count, [of_source if it else own for it in self.adapter.reads_source])

    def text(self, tokens: list[int]) -> str:
        return output_text(self.tokenizer, tokens)
