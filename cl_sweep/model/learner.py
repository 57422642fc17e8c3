"""The arithmetic on the model: gradients, optimiser steps, generation and probes. It knows no task or method."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, kl_div

from cl_sweep.config.run import ComputeSettings, TrainSettings
from cl_sweep.data.encoding import Example, output_text
from cl_sweep.errors import UserError, is_out_of_memory
from cl_sweep.model.adapter import Adapter
from cl_sweep.model.device import gpu_kernels
from cl_sweep.model.engines import Outputs, PlainEngine, Seq2SeqEngine, greedy, sampler
from cl_sweep.model.fast.engine import PackedEngine, why_plain
from cl_sweep.model.fast.t5 import PackedT5Engine
from cl_sweep.model.layout import Batch, Layout, by_example, pack, teacher_forced, to_device
from cl_sweep.model.loading import DTYPES
from cl_sweep.seeds import derive_seed

log = logging.getLogger(__name__)

TokenLoss = Callable[[Tensor, Example], Tensor]  # an example's logits, to a loss for each answer token

SCORE_TOKENS = {"cpu": 4096, "cuda": 65536}
MAX_LR = torch.finfo(torch.float32).max / 10  # Adam's first step divides it by 1 - 0.9


class Probed(NamedTuple):
    """For each probe: its states at the gold answer's positions and, if asked for, its greedy output."""

    hidden: list[Tensor]
    features: list[Tensor]
    outputs: list[str]


class Measures(NamedTuple):
    """For each probe, averaged over its gold answer's positions."""

    loss: list[float]
    entropy: list[float]
    kl: list[float]  # KL(snapshot ‖ now) of the next token


class Learner:
    def __init__(self, adapter: Adapter, tokenizer: Any, train: TrainSettings, compute: ComputeSettings) -> None:
        self.adapter, self.tokenizer, self.train, self.compute = adapter, tokenizer, train, compute
        self.device = adapter.weights.device
        self.score_tokens = compute.score_tokens or SCORE_TOKENS[self.device.type]
        self.warnings: list[str] = []  # about the model's files
        self.sums: list[Tensor] = []  # while `summing_outputs` is open
        self._watching: Callable[[Layout], AbstractContextManager[Any]] = nullcontext  # a training pass
        self.fitting: dict[str, int] = {}  # by kind of work: the padded tokens that fitted once memory had run out

        model = adapter.model.get_base_model()
        self.precision = next(name for name, dtype in DTYPES.items() if dtype == model.dtype)
        self.why_plain = why_plain(compute, train, model.config)
        plain, fast = (
            (Seq2SeqEngine, PackedT5Engine) if model.config.is_encoder_decoder else (PlainEngine, PackedEngine)
        )
        self.engine = (plain if self.why_plain else fast)(adapter, tokenizer.eos_token_id, compute)

    @property
    def weights(self) -> Tensor:
        """All trainable weights, as one vector."""
        return self.adapter.weights

    def set_weights(self, weights: Tensor) -> None:
        self.adapter.set_weights(weights)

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

    def wait(self) -> None:
        """Until a GPU has done its queued work, so that the work can be timed."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def kernels(self) -> AbstractContextManager[None]:
        """For all work on the model. A CPU's kernels are deterministic as they are."""
        return gpu_kernels(self.compute.deterministic) if self.device.type == "cuda" else nullcontext()

    def new_optimizer(self) -> torch.optim.Optimizer:
        betas = (0.9, self.train.beta2)
        return torch.optim.AdamW([self.weights], betas=betas, weight_decay=self.train.weight_decay, foreach=False)

    @torch.enable_grad()
    def gradient(self, batch: Batch, dropout_seed: int | None, loss: TokenLoss | None = None) -> tuple[Tensor, Tensor]:
        """The mean loss over all answer tokens and its gradient, however the batch is split."""
        target_count = sum(len(example.answer) for example in batch)
        weights = _shard_weights(batch, self.train.loss_shards) if self.train.loss_shards > 1 else None

        def backward(part: Batch, rows: range) -> Tensor:
            if rows.start == 0:  # also where the batch starts over in smaller parts
                for total in (self.adapter.gradient, *self.sums):
                    total.zero_()
            layout = self.engine.layout(part)
            if dropout_seed is not None and self.adapter.masks.rate:
                self._draw_masks(dropout_seed, batch, rows, layout)
            with self._watching(layout), self._backbone_dropout(dropout_seed, rows):
                logits = self.engine.answer_logits(part, layout).float()
            if loss is None:
                losses = cross_entropy(logits, self._targets(part), reduction="sum" if weights is None else "none")
            else:
                with self.adapter.pass_set_aside():  # `loss` may make a pass of its own
                    losses = _token_losses(loss, logits, part)
            if weights is not None:
                losses = losses * to_device(np.concatenate(weights[rows.start : rows.stop]), self.device)
            share = losses.sum() / target_count
            with self._backbone_dropout(dropout_seed, rows):  # for gradient checkpointing
                share.backward()
            return share.detach()

        try:
            shares = self._in_parts("train", batch, backward, self.compute.micro_batch_size)
        finally:
            self.adapter.masks.use(None)
        return torch.stack(shares).sum(), self.adapter.gradient.clone()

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

    @contextmanager
    def summing_outputs(self, function: Callable[[Tensor], Tensor]) -> Iterator[list[tuple[Tensor, Tensor]]]:
        """For each layer, the sums of function(A x) and of function(its output) over the tokens of a `gradient`."""
        self.sums = [self.weights.new_zeros(len(factor.weight)) for factor in self.adapter.factors]
        self._watching, self.engine.has_hooks = partial(self._adding_to_sums, function), True
        try:
            yield list(zip(self.sums[::2], self.sums[1::2], strict=True))
        finally:
            self.sums, self._watching, self.engine.has_hooks = [], nullcontext, False

    def _adding_to_sums(self, function: Callable[[Tensor], Tensor], layout: Layout) -> ExitStack:
        @torch.no_grad()
        def add(total: Tensor, counts: Tensor, module: Any, inputs: Any, output: Tensor) -> None:
            trainable = output.flatten(0, -2)[:, -len(total) :]  # frozen ranks come first
            total += counts @ function(trainable.float())

        hooks, adapter = ExitStack(), self.adapter
        for at, counts in enumerate(adapter.for_each_layer(layout, Layout.counts)):
            for total, module in zip(self.sums[2 * at :], (adapter.factors[2 * at], adapter.modules[at]), strict=False):
                hooks.enter_context(module.register_forward_hook(partial(add, total, counts)))
        return hooks

    def token_losses(self, logits: Tensor, example: Example) -> Tensor:
        return cross_entropy(logits, self._targets([example]), reduction="none")

    def fisher(self, examples: Batch) -> Tensor:
        """The diagonal empirical Fisher: the mean squared gradient of each answer's log-likelihood, without dropout."""
        total = torch.zeros_like(self.adapter.gradient)
        for example in examples:
            total += (self.gradient([example], dropout_seed=None)[1] * len(example.answer)) ** 2
        return total / len(examples)

    def logits(self, examples: Batch) -> list[Tensor]:
        """For each example, the fp32 logits that predict its answer tokens."""
        return self._for_each(examples, self._answer_logits, lambda logits, example: logits.clone())

    def losses(self, examples: Batch) -> Tensor:
        means = self._for_each(examples, self._answer_logits, lambda *pair: self.token_losses(*pair).mean())
        return torch.stack(means) if means else self.weights.new_empty(0)

    def features(self, examples: Batch) -> list[Tensor]:
        """For each example, the least from which `logits_from` gives its logits."""
        return self._for_each(examples, self.engine.head_inputs, lambda features, example: features.clone())

    @torch.no_grad()
    def logits_from(self, features: Tensor) -> Tensor:
        """Logits pass as they are."""
        head = self.adapter.model.get_output_embeddings()
        return (features if features.shape[-1] == len(head.weight) else head(features)).float()

    def hidden_states(self, examples: Batch) -> Tensor:
        """The final hidden state at each prompt's last token."""
        size = self.train.batch_size
        probed = [self.probe(examples[at : at + size], generate=False) for at in range(0, len(examples), size)]
        return torch.stack([states[0].float() for part in probed for states in part.hidden])

    def embeddings(self, example: Example) -> Tensor:
        return self.adapter.model.get_input_embeddings()(to_device(example.prompt, self.device)).float()

    def generate(self, batch: Batch) -> list[str]:
        return [self.text(tokens) for tokens in self.generate_tokens(batch)]

    @torch.no_grad()
    def generate_tokens(
        self, batch: Batch, temperature: float = 0, top_p: float = 1, seeds: Sequence[int] = ()
    ) -> Outputs:
        """Greedy at temperature 0. Otherwise, each example needs a seed."""

        def decode(part: Batch, rows: range) -> Outputs:
            choose = sampler(temperature, top_p, [seeds[row] for row in rows]) if temperature else greedy
            return self.engine.generate(part, choose)

        return [tokens for outputs in self._in_parts("decode", batch, decode) for tokens in outputs]

    def text(self, tokens: list[int]) -> str:
        return output_text(self.tokenizer, tokens)

    @torch.no_grad()
    def probe(self, batch: Batch, generate: bool) -> Probed:
        kind = "decode" if generate else "forward"
        parts = self._in_parts(kind, batch, lambda part, rows: self.engine.probe(part, generate))
        hidden, features, outputs = zip(*parts, strict=True)
        texts = [self.text(tokens) for part in outputs for tokens in part]
        return Probed(by_example(torch.cat(hidden), batch), by_example(torch.cat(features), batch), texts)

    @torch.no_grad()
    def measure(self, batch: Batch, features: Sequence[Tensor], snapshot: Sequence[Tensor]) -> Measures:
        """`snapshot` holds earlier features of the batch's first few examples, or of none."""
        # In fp32: rounding logits to bf16 would by itself look like drift.
        logits = self.engine.logits(torch.cat([part.to(self.device).float() for part in (*features, *snapshot)]))
        now, before = logits.log_softmax(-1).tensor_split([sum(map(len, features))])
        loss = -now.gather(1, self._targets(batch)[:, None])[:, 0]
        entropy = torch.special.entr(now.exp()).sum(-1)
        kl = kl_div(now[: len(before)], before, log_target=True, reduction="none").sum(-1)
        # One copy, and so one wait for the device.
        pieces = by_example(torch.cat([loss, entropy, kl]).cpu(), [*batch, *batch, *batch[: len(snapshot)]])
        means, count = [piece.mean().item() for piece in pieces], len(batch)
        return Measures(loss=means[:count], entropy=means[count : 2 * count], kl=means[2 * count :])

    def distance(self, before: Sequence[Tensor], now: Sequence[Tensor]) -> float:
        difference = torch.cat(list(now)).float() - torch.cat(list(before)).to(self.device).float()
        return torch.linalg.vector_norm(difference, dtype=torch.float64).item()

    def _targets(self, batch: Batch) -> Tensor:
        return to_device(np.concatenate([example.answer for example in batch]), self.device)

    def _answer_logits(self, batch: Batch) -> Tensor:
        return self.engine.answer_logits(batch, self.engine.layout(batch)).float()

    @torch.no_grad()
    def _for_each(self, examples: Batch, compute: Callable[[Batch], Tensor], keep: TokenLoss) -> list[Tensor]:
        def forward(part: Batch, rows: range) -> list[Tensor]:
            return list(map(keep, by_example(compute(part), part), part))

        size = self.compute.micro_batch_size or self.train.batch_size
        return [value for part in self._in_parts("forward", examples, forward, size) for value in part]

    def _in_parts(self, kind: str, batch: Batch, work: Callable[[Batch, range], Any], size: int | None = None) -> list:
        """Starts over with halved parts whenever memory runs out, and begins later batches at the size that fitted."""
        rows = range(len(batch))
        longest = max(
            (len(it.prompt) + it.max_new_tokens if kind == "decode" else it.length for it in batch), default=1
        )
        size = max(1, int(min(size or math.inf, len(batch), self.fitting.get(kind, math.inf) / longest)))
        while True:
            try:
                return [work(batch[start : start + size], rows[start : start + size]) for start in rows[::size]]
            except RuntimeError as error:
                if not is_out_of_memory(error) or (not (had_graphs := self.engine.release()) and size == 1):
                    raise
            torch.cuda.empty_cache()  # outside the handler, whose traceback keeps the failed attempt's tensors alive
            if not had_graphs:  # which give up their memory before a batch is split
                size = (size + 1) // 2
                self.fitting[kind] = size * longest
                log.info("Out of memory: taking %d examples of this length at a time from now on", size)

    @contextmanager
    def _backbone_dropout(self, seed: int | None, rows: range) -> Iterator[None]:
        """It draws from torch's generator, so its masks depend on the path and on how a batch is split."""
        if seed is None or not self.train.backbone_dropout:
            yield
            return
        with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(derive_seed(seed, "backbone", rows.start))
            self.adapter.model.train()
            try:
                yield
            finally:
                self.adapter.model.eval()

    def _draw_masks(self, seed: int, batch: Batch, rows: range, layout: Layout) -> None:
        """Dropout is drawn for the whole batch as the fast path packs it, so no engine and no split changes it."""
        whole = pack(teacher_forced(batch), [example.shared for example in batch]).padded(self.device)
        count = len(whole.tokens)

        def places_in_whole(side: Layout) -> np.ndarray:
            places = np.arange(len(side.tokens)) % count  # for padding, any will do
            for row, slots in zip(rows, side.slots, strict=True):
                places[slots] = whole.slots[row][-len(slots) :] if side is layout else whole.slots[row][: len(slots)]
            return places

        places = None
        if layout.source or not np.array_equal(places_in_whole(layout), np.arange(count)):
            places = self.adapter.for_each_layer(layout, places_in_whole)
        self.adapter.masks.draw(seed, count, places)


def _token_losses(loss: TokenLoss, logits: Tensor, batch: Batch) -> Tensor:
    per_token = list(map(loss, by_example(logits, batch), batch))
    # A single number could be a sum or a mean, which weigh examples differently.
    if [getattr(values, "shape", None) for values in per_token] != [(len(example.answer),) for example in batch]:
        raise UserError(
            "The `loss` of model.gradient should return a tensor with one number for each answer token. "
            "Reduce over the vocabulary only, as in .mean(-1)."
        )
    return torch.cat(per_token)


def _shard_weights(batch: Batch, shards: int) -> list[np.ndarray]:
    """For each answer token, what makes the batch's mean that of the means of so many devices, dealt rows in turn."""
    lengths = np.array([len(example.answer) for example in batch])
    shard = np.arange(len(batch)) % shards
    tokens = np.bincount(shard, lengths)
    return [np.full(length, tokens.mean() / tokens[at], np.float32) for length, at in zip(lengths, shard, strict=True)]
