"""The blocks below the adapter give the same output in every epoch, run and method, so a study computes it once.

Where results have to repeat bit for bit, each sequence is computed alone. Its values then depend on nothing else, such
as which run first needed it, or whether the shelf had room for it.
"""

import hashlib
import time
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cl_sweep.data.encoding import Example
from cl_sweep.model.decoder import Attention, Decoder
from cl_sweep.model.engine import Layout
from cl_sweep.model.packing import pack, to_device
from cl_sweep.model.shelf import Shelf

Kind = Literal["hidden", "keys"]
# Keys and values are many times as large as hidden states, and serve decoding only. A GPU keeps none, since they would
# travel to the host and back.
SHARES: dict[Kind, float] = {"hidden": 1.0, "keys": 0.5}


class Piece(NamedTuple):
    """The tokens of a sequence from `start` on: an instruction, or what follows one."""

    tokens: tuple[int, ...]
    start: int

    def key(self, kind: Kind) -> bytes:
        return hashlib.sha256(repr((kind, *self)).encode()).digest()[:16]


class FrozenBlocks:
    def __init__(self, decoder: Decoder, attention: Callable[[Layout], Attention], shelf: Shelf) -> None:
        self.decoder, self.attention, self.shelf = decoder, attention, shelf
        self.blocks = decoder.blocks[: decoder.first_adapted]
        self.embeddings = decoder.body.embed_tokens
        self.seconds = 0.0  # spent on what the shelf lacked
        self.shapes = {
            "hidden": (-1, self.embeddings.embedding_dim),
            "keys": (len(self.blocks), 2, -1, self.blocks[0].key_heads, self.blocks[0].head_size),
        }

    def hidden(self, batch: Sequence[Example], layout: Layout, will_decode: bool) -> Tensor:
        """The input of the first adapted block, for each token of the layout."""
        rows = _pieces(batch, layout)
        kinds: tuple[Kind, ...] = ("hidden", "keys") if will_decode and self.embeddings.weight.is_cpu else ("hidden",)
        found = self._find([piece for row in rows for piece in row], kinds)
        hidden = torch.zeros(len(layout.tokens), self.embeddings.embedding_dim, dtype=self.embeddings.weight.dtype)
        for row, slots in zip(rows, layout.slots, strict=True):
            for piece in row:
                hidden[slots[piece.start] : slots[len(piece.tokens) - 1] + 1] = found[piece]
        return hidden.to(self.embeddings.weight.device, non_blocking=True)

    def keys(self, batch: Sequence[Example], layout: Layout, rows: Sequence[int]) -> list[Tensor]:
        """For each of these rows, blocks × 2 × tokens × heads × head size."""
        pieces = _pieces(batch, layout)
        if not self.embeddings.weight.is_cpu:
            whole = [Piece(pieces[row][-1].tokens, 0) for row in rows]
            return [values["keys"] for values in self._compute(whole, with_keys=True)]
        found = self._find([piece for row in rows for piece in pieces[row]], ("keys",))
        return [torch.cat([found[piece] for piece in pieces[row]], dim=2) for row in rows]

    def _find(self, pieces: Sequence[Piece], kinds: tuple[Kind, ...]) -> dict[Piece, Tensor]:
        """Of the first kind. What has to be computed is kept in all of them."""
        pieces, found = list(dict.fromkeys(pieces)), {}
        if any(piece.key(kinds[0]) not in self.shelf.places for piece in pieces):
            self.shelf.refresh()
        for piece in pieces:
            if content := self.shelf.get(piece.key(kinds[0])):
                found[piece] = torch.frombuffer(content, dtype=self.embeddings.weight.dtype).view(self.shapes[kinds[0]])
        missing = [piece for piece in pieces if piece not in found]
        started = time.perf_counter()
        one_by_one = self.embeddings.weight.is_cpu or torch.are_deterministic_algorithms_enabled()
        for group in [[piece] for piece in missing] if one_by_one else filter(None, [missing]):
            for piece, values in zip(group, self._compute(group, "keys" in kinds), strict=True):
                values = {kind: values[kind].contiguous().cpu() for kind in kinds}
                found[piece] = values[kinds[0]]
                for kind in kinds:
                    if piece.key(kind) not in self.shelf.places:
                        self.shelf.put(piece.key(kind), values[kind].view(torch.uint8).numpy().tobytes(), SHARES[kind])
        self.seconds += time.perf_counter() - started if missing else 0.0
        return found

    @torch.no_grad()
    def _compute(self, pieces: Sequence[Piece], with_keys: bool) -> list[dict[Kind, Tensor]]:
        layout, device = pack([piece.tokens for piece in pieces]), self.embeddings.weight.device
        separate, keys = self.attention(layout), []

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            if with_keys:
                keys.append(torch.stack([key, value]))
            return separate(layer, query, key, value)

        embedded, positions = self.embeddings(to_device(layout.tokens, device)), to_device(layout.positions, device)
        computed: dict[Kind, Tensor] = {"hidden": self.decoder.through(self.blocks, embedded, positions, attend, {})}
        if with_keys:
            computed["keys"] = torch.stack(keys)
        places = [(own[piece.start], len(own) - piece.start) for piece, own in zip(pieces, layout.slots, strict=True)]
        return [
            {kind: values.narrow(self.shapes[kind].index(-1), *place) for kind, values in computed.items()}
            for place in places
        ]


def _pieces(batch: Sequence[Example], layout: Layout) -> list[list[Piece]]:
    rows = []
    for example, slots in zip(batch, layout.slots, strict=True):
        tokens = tuple(np.take(layout.tokens, slots).tolist())
        both = Piece(tokens[: example.shared], 0), Piece(tokens, example.shared)
        rows.append([piece for piece in both if piece.start < len(piece.tokens)])
    return rows
