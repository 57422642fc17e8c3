"""The arithmetic on the model: gradients, optimiser steps, generation and probes. It knows no task or method."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm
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
from cl_sweep.seeds import derive_seed

log = logging.getLogger(__name__)

TokenLoss = Callable[[Tensor, Example], Tensor]  # an example's logits, to a loss for each answer token

SCORE_TOKENS = {"cpu": 4096, "cuda": 65536}
MEASURED_TOKENS = 1024  # at once, since each has several copies of its logits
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

        config, self.precision = adapter.backbone.config, adapter.precision
        self.why_plain = why_plain(compute, train, config, adapter.kind)
        plain, fast = (Seq2SeqEngine, PackedT5Engine) if config.is_encoder_decoder else (PlainEngine, PackedEngine)
        engine: Any = plain if self.why_plain else fast
        self.engine: PlainEngine = engine(adapter, tokenizer.eos_token_id, compute)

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

    @contextmanager
    def kernels(self) -> Iterator[None]:
        """For all work on the model. A CPU's kernels are deterministic as they are."""
        of_device = gpu_kernels(self.compute.deterministic) if self.device.type == "cuda" else nullcontext()
        with of_device, self.adapter.working():
            yield

    def new_optimizer(self) -> torch.optim.Optimizer:
        options: Any = {"foreach": False} if self.adapter.has_pairs else {"fused": True}
        betas, pieces = (0.9, self.train.beta2), self.adapter.pieces(self.weights)
        return torch.optim.AdamW(pieces, betas=betas, weight_decay=self.train.weight_decay, **options)

    @torch.enable_grad()
    def gradient(self, batch: Batch, dropout_seed: int | None, loss: TokenLoss | None = None) -> tuple[Tensor, Tensor]:
        """The mean loss over all answer tokens and its gradient, however the batch is split."""
        adapter, target_count = self.adapter, sum(len(example.answer) for example in batch)
        weights = _shard_weights(batch, self.train.loss_shards) if self.train.loss_shards > 1 else None

        def backward(part: Batch, rows: range) -> Tensor:
            if rows.start == 0:  # also where the batch starts over in smaller parts
                adapter.zero_gradient()
                for total in self.sums:
                    total.zero_()
            # The processes of a sharded run deal the rows out. One that gets none must still make the passes.
            own = rows[adapter.shard :: adapter.shards]
            rows = own or rows[:1]
            part = [batch[row] for row in rows]
            layout = self.engine.layout(part)
            if dropout_seed is not None and adapter.masks.rate:
                self._draw_masks(dropout_seed, batch, rows, layout)
            with self._watching(layout), self._backbone_dropout(dropout_seed, rows):
                logits = self.engine.answer_logits(part, layout).float()
            if loss is None:
                losses = cross_entropy(logits, self._targets(part), reduction="sum" if weights is None else "none")
            else:
                with adapter.pass_set_aside():  # `loss` may make a pass of its own
                    losses = _token_losses(loss, logits, part)
            if weights is not None:
                losses = losses * to_device(np.concatenate([weights[row] for row in rows]), self.device)
            share = losses.sum() / (target_count if own else math.inf)
            with self._backbone_dropout(dropout_seed, rows):  # for gradient checkpointing
                share.backward()
            return share.detach()

        try:
            shares = self._in_parts("train", batch, backward, self.compute.micro_batch_size)
        finally:
            adapter.masks.use(None)
        return adapter.total(torch.stack(shares).sum()), self._without_held(adapter.take_gradient())

    @torch.enable_grad()
    def update(
        self,
        loss: Tensor | None,
        gradient: Tensor,
        optimizer: torch.optim.Optimizer,
        lr: float,
        penalty: Callable[[], Tensor | None] = lambda: None,
        edit: Callable[[Tensor], None] = lambda gradient: None,
    ) -> tuple[float, float]:
        """One optimiser step. Returns the loss, with any penalty, and the step's Euclidean length."""
        extra = penalty()
        gradient = self.adapter.checked(gradient, "a gradient").to(self.weights)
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
            gradient = self.adapter.plus_gradient_of(extra, gradient)
            loss = loss + extra.detach().reshape(())
        with torch.no_grad():
            edit(gradient)
        l2 = self._step(self._without_held(gradient), optimizer, lr)
        loss_value, l2_value = torch.stack([loss.double(), l2]).tolist()  # the step's one wait for the device
        return loss_value, l2_value

    @torch.no_grad()
    def _step(self, gradient: Tensor, optimizer: torch.optim.Optimizer, lr: float) -> Tensor:
        """Clips the gradient, and returns the step's length."""
        adapter, [group], lengths = self.adapter, optimizer.param_groups, []
        pieces = adapter.pieces(gradient)
        clip = (self.train.clip / (self._length(list(map(vector_norm, pieces))) + 1e-6)).clamp(max=1)
        # torch refuses a step beyond float32. This one is let through, to be reported as not finite.
        group["lr"] = lr if lr < MAX_LR else float("inf")
        for weights, piece in zip(group["params"], pieces, strict=True):
            before, weights.grad = weights.clone(), piece * clip
            optimizer.step()
            weights.grad = None
            for held, as_it_was in zip(adapter.held_in(weights), adapter.held_in(before), strict=True):
                held.copy_(as_it_was)  # against weight decay and momentum
            # Summed in float64: in float32, a CPU's norm of a million weights is off in the fifth digit.
            lengths.append(vector_norm(before.sub_(weights), dtype=torch.float64))
        return self._length(lengths)

    def _length(self, of_pieces: list[Tensor]) -> Tensor:
        return self.adapter.total(torch.stack(of_pieces).square().sum()).sqrt()

    def _without_held(self, gradient: Tensor) -> Tensor:
        for part in self.adapter.held_in(gradient):
            part.zero_()
        return gradient

    @contextmanager
    def summing_outputs(self, function: Callable[[Tensor], Tensor]) -> Iterator[list[tuple[Tensor, ...]]]:
        """For each trained matrix of each layer, the sum of function(its output) over the tokens of a `gradient`."""
        outputs = [self.adapter.outputs_of(layer) for layer in range(len(self.adapter.modules))]
        sums = [tuple(self.weights.new_zeros(rows) for _, rows in own) for own in outputs]

        @torch.no_grad()
        def add(total: Tensor, counts: Tensor, module: Any, inputs: Any, output: Tensor) -> None:
            trainable = output.flatten(0, -2)[:, -len(total) :]  # frozen ranks come first
            total += counts @ function(trainable.float())

        def watch(layout: Layout) -> ExitStack:
            hooks = ExitStack()
            for at, counts in enumerate(self.adapter.for_each_layer(layout, Layout.counts)):
                for (module, _), total in zip(outputs[at], sums[at], strict=True):
                    hooks.enter_context(module.register_forward_hook(partial(add, total, counts)))
            return hooks

        self.sums, self._watching, self.engine.has_hooks = [total for own in sums for total in own], watch, True
        try:
            yield sums
        finally:
            self.sums, self._watching, self.engine.has_hooks = [], nullcontext, False

    @torch.enable_grad()  # or the fast path would send a layer its tokens in pieces
    def sum_over_inputs(self, function: Callable[[Tensor], Tensor], examples: Batch) -> list[Tensor]:
        """For each layer, the sum over batches of function(its input, with a row for each token)."""
        sums: dict[int, Tensor] = {}
        owners: dict[int, int] = {}  # layers that read one input, such as q and v, share a sum
        latest: list[Any] = [None, 0]  # input, and its first reader

        @torch.no_grad()
        def add(layer: int, rows: Tensor, module: Any, inputs: tuple[Tensor, ...]) -> None:
            if inputs[0] is not latest[0]:
                latest[:] = inputs[0], layer
                sums[layer] = sums.get(layer, 0) + function(inputs[0].flatten(0, -2).index_select(0, rows).float())
            owners[layer] = latest[1]

        def forward(part: Batch, rows: range) -> None:
            if rows.start == 0:
                sums.clear()
            layout = self.engine.layout(part)
            with ExitStack() as hooks:
                for at, slots in enumerate(self.adapter.for_each_layer(layout, lambda it: np.concatenate(it.slots))):
                    hooks.enter_context(self.adapter.modules[at].register_forward_pre_hook(partial(add, at, slots)))
                self.engine.answer_logits(part, layout)

        self.engine.has_hooks = True
        try:
            self._in_parts("train", examples, forward, self.compute.micro_batch_size or self.train.batch_size)
        finally:
            self.engine.has_hooks = bool(self.sums)
        return [sums[owners[layer]] for layer in range(len(self.adapter.modules))]

    def token_losses(self, logits: Tensor, example: Example) -> Tensor:
        return cross_entropy(logits, self._targets([example]), reduction="none")

    def fisher(self, examples: Batch) -> Tensor:
        """The diagonal empirical Fisher: the mean squared gradient of each answer's log-likelihood, without dropout."""
        total = torch.zeros_like(self.weights)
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
        head = self.adapter.backbone.get_output_embeddings()
        return (features if features.shape[-1] == len(head.weight) else head(features)).float()

    def hidden_states(self, examples: Batch) -> Tensor:
        """The final hidden state at each prompt's last token."""
        size = self.train.batch_size
        probed = [self.probe(examples[at : at + size], generate=False) for at in range(0, len(examples), size)]
        return torch.stack([states[0].float() for part in probed for states in part.hidden])

    @torch.no_grad()
    def embeddings(self, example: Example) -> Tensor:
        return self.adapter.backbone.get_input_embeddings()(to_device(example.prompt, self.device)).float()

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

        def work(part: Batch, rows: range) -> Measures:
            return self._measure(part, features[rows.start : rows.stop], snapshot[rows.start : rows.stop])

        size = 1 if sum(map(len, features)) > MEASURED_TOKENS else None  # as in raw text
        parts = self._in_parts("measure", batch, work, size)
        return Measures(*(list(chain(*lists)) for lists in zip(*parts, strict=True)))

    def _measure(self, batch: Batch, features: Sequence[Tensor], snapshot: Sequence[Tensor]) -> Measures:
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
        return vector_norm(difference, dtype=torch.float64).item()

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
        self.adapter.before_passes()
        while True:
            try:
                return [work(batch[start : start + size], rows[start : start + size]) for start in rows[::size]]
            except RuntimeError as error:
                if not is_out_of_memory(error) or self.adapter.shards > 1:  # whose other processes would go on
                    raise
                if not (had_graphs := self.engine.release()) and size == 1:
                    raise
            torch.cuda.empty_cache()  # outside the handler, whose traceback keeps the failed attempt's tensors alive
            if not had_graphs:  # which give up their memory before a batch is split
                size = (size + 1) // 2
                self.fitting[kind] = size * longest
                log.info("Out of memory: taking examples of this length %d at a time from now on", size)

    @contextmanager
    def _backbone_dropout(self, seed: int | None, rows: range) -> Iterator[None]:
        """It draws from torch's generator, so its masks depend on the path and on how a batch is split."""
        if seed is None or not self.train.backbone_dropout:
            yield
            return
        with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(derive_seed(seed, "backbone", rows.start))
            self.adapter.backbone.train()
            try:
                yield
            finally:
                self.adapter.backbone.eval()

    def _draw_masks(self, seed: int, batch: Batch, rows: range, layout: Layout) -> None:
        """Dropout is drawn for the whole batch as the fast path packs it, so no engine and no split changes it."""
        if self.train.backbone_dropout:  # which depends on both, so each part is spared the others' draws
            seed, batch, rows = derive_seed(seed, "part", rows.start), [batch[row] for row in rows], range(len(rows))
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
