"""The blocks below the adapter give the same output in every epoch, run and method, so a study computes it once.

Where results have to repeat bit for bit, each sequence is computed alone. Its values then depend on nothing else, such
as which run first needed it, or whether the cache had room for it.
"""

import hashlib
import logging
import os
import struct
import time
import uuid
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cl_sweep.model.fast.decoder import Decoder
from cl_sweep.model.layout import Batch, Layout, pack, to_device

log = logging.getLogger(__name__)

Piece = tuple[tuple[int, ...], int]  # a sequence and where the piece starts in it: an instruction, or what follows one

# Of the cache's limit. Keys and values are many times as large as hidden states, and serve decoding only.
SHARES = {"hidden": 1.0, "keys": 0.5}
HEADER = struct.Struct("<16sQI")  # an entry's key, its length, and a checksum of both key and content


class DiskCache:
    """Bytes by key, in a folder that many processes share. Files of another `name` only count towards the limit.

    Each process appends to a file of its own and reads everybody's, so nothing needs a lock. An entry that is cut short
    or damaged is not found.
    """

    def __init__(self, folder: Path, name: str, limit: int) -> None:
        self.folder, self.name, self.limit = folder, name, limit
        self.own = folder / f"{name}-{uuid.uuid4().hex[:12]}.bin"
        self.places: dict[bytes, tuple[Path, int, int, int]] = {}
        self.indexed: dict[Path, int] = {}  # up to which byte
        self.size, self.is_full = 0, False
        self.idle = {path: stat.st_mtime_ns for path, stat in self._files().items()}  # with their last use

    def refresh(self) -> None:
        """Finds what has been added since."""
        sizes = {path: stat.st_size for path, stat in self._files().items()}
        self.size = sum(sizes.values())
        for path, size in sizes.items():
            if path.name.startswith(self.name) and size > self.indexed.setdefault(path, 0):
                self._index(path, size)

    def get(self, key: bytes) -> bytearray | None:
        if key not in self.places:
            return None
        path, offset, length, checksum = self.places[key]
        content = bytearray(length)
        with suppress(OSError), path.open("rb") as file:
            file.seek(offset)
            file.readinto(content)
            if self.idle.pop(path, None) is not None:
                os.utime(path)
        if zlib.crc32(content, zlib.crc32(key)) == checksum:
            return content
        del self.places[key]
        return None

    def put(self, key: bytes, content: bytes, share: float = 1.0) -> None:
        """Only while the folder stays within that share of its limit."""
        if self.is_full or key in self.places:
            return
        room, checksum = share * self.limit - HEADER.size - len(content), zlib.crc32(content, zlib.crc32(key))
        if self.size > room:
            self._evict(room, spares_own_name=share < 1)
        try:
            if self.size <= room:
                self.folder.mkdir(parents=True, exist_ok=True)
                with self.own.open("ab") as file:
                    self.size += file.write(HEADER.pack(key, len(content), checksum) + content)
                    self.indexed[self.own] = end = file.tell()
                self.places[key] = self.own, end - len(content), len(content), checksum
            elif share == 1:
                raise OSError(f"It has reached compute.frozen_cache_gb={self.limit / 1e9:g}")
        except OSError as error:
            self.is_full = True
            log.warning(
                "Cannot add to %s: %s. What it lacks is computed each time, which is slower.", self.folder, error
            )

    def _files(self) -> dict[Path, os.stat_result]:
        files = {}
        for path in self.folder.glob("*.bin"):
            with suppress(OSError):  # the folder may be deleted at any time
                files[path] = path.stat()
        return files

    def _index(self, path: Path, size: int) -> None:
        with suppress(OSError, struct.error), path.open("rb", buffering=0) as file:
            while (start := file.seek(self.indexed[path]) + HEADER.size) <= size:
                key, length, checksum = HEADER.unpack(file.read(HEADER.size))
                if start + length > size:
                    break
                self.places[key], self.indexed[path] = (path, start, length, checksum), start + length

    def _evict(self, room: float, spares_own_name: bool) -> None:
        """The files used longest ago go first, but none that this run, or one beside it, has used since it began."""
        for path, last_use in sorted(self.idle.items(), key=lambda item: item[1]):
            if self.size > room and not (spares_own_name and path.name.startswith(self.name)):
                del self.idle[path]
                with suppress(OSError):
                    if (stat := path.stat()).st_mtime_ns == last_use:
                        path.unlink()
                        self.size -= stat.st_size


class FrozenBlocks:
    def __init__(self, decoder: Decoder, attention: Any, disk: DiskCache) -> None:
        self.decoder, self.attention, self.disk = decoder, attention, disk
        self.blocks, self.is_cpu = decoder.blocks[: decoder.first_adapted], decoder.device.type == "cpu"
        self.seconds = 0.0  # spent on what the cache lacked
        keys = len(self.blocks), 2, self.blocks[0].key_heads, self.blocks[0].head_size
        self.shapes = {"hidden": (decoder.embed.embedding_dim,), "keys": keys}  # of one token

    def hidden(self, batch: Batch, layout: Layout, will_decode: bool) -> Tensor:
        """The input of the first adapted block, for each token of the layout."""
        rows = _pieces(batch, layout)
        found = self._find(rows, ["hidden", "keys"] if will_decode and self.is_cpu else ["hidden"])
        hidden = torch.zeros(len(layout.tokens), *self.shapes["hidden"], dtype=self.decoder.dtype)
        for pieces, slots in zip(rows, layout.slots, strict=True):
            for tokens, start in pieces:
                hidden[slots[start] : slots[len(tokens) - 1] + 1] = found[tokens, start]
        return hidden.to(self.decoder.device, non_blocking=True)

    def keys(self, batch: Batch, layout: Layout, rows: Sequence[int]) -> list[Tensor]:
        """The keys and values of each of these rows. A GPU keeps none, since they would travel to the host and back."""
        pieces = _pieces(batch, layout)
        if not self.is_cpu:
            return [values["keys"] for values in self._compute([(pieces[row][-1][0], 0) for row in rows], True)]
        found = self._find([pieces[row] for row in rows], ["keys"])
        return [torch.cat([found[piece] for piece in pieces[row]]) for row in rows]

    def _find(self, rows: list[list[Piece]], kinds: list[str]) -> dict[Piece, Tensor]:
        """The values of the first kind. What has to be computed is kept in all kinds."""
        keys, found = {piece: _key(kinds[0], piece) for row in rows for piece in row}, {}
        if any(key not in self.disk.places for key in keys.values()):
            self.disk.refresh()
        for piece, key in keys.items():
            if content := self.disk.get(key):
                found[piece] = torch.frombuffer(content, dtype=self.decoder.dtype).view(-1, *self.shapes[kinds[0]])
        if missing := [piece for piece in keys if piece not in found]:
            started, one_by_one = time.perf_counter(), self.is_cpu or torch.are_deterministic_algorithms_enabled()
            for group in [[piece] for piece in missing] if one_by_one else [missing]:
                for piece, values in zip(group, self._compute(group, "keys" in kinds), strict=True):
                    for kind in kinds:
                        values[kind] = values[kind].contiguous().cpu()
                        self.disk.put(_key(kind, piece), values[kind].view(torch.uint8).numpy().tobytes(), SHARES[kind])
                    found[piece] = values[kinds[0]]
            self.seconds += time.perf_counter() - started
        return found

    @torch.no_grad()
    def _compute(self, pieces: Sequence[Piece], with_keys: bool) -> list[dict[str, Tensor]]:
        layout, decoder, keys = pack([tokens for tokens, _ in pieces]), self.decoder, []
        attention = self.attention(layout, decoder)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            if with_keys:
                keys.append(torch.stack([key, value], dim=1))
            return attention(query, key, value, *attention.indices)

        tokens, positions = to_device(layout.tokens, decoder.device), to_device(layout.positions(), decoder.device)
        computed = {"hidden": decoder.through(self.blocks, decoder.embed(tokens), positions, attend, {})}
        if with_keys:
            computed["keys"] = torch.stack(keys, dim=1)
        spans = [slice(slots[start], slots[-1] + 1) for (_, start), slots in zip(pieces, layout.slots, strict=True)]
        return [{kind: values[span] for kind, values in computed.items()} for span in spans]


def _pieces(batch: Batch, layout: Layout) -> list[list[Piece]]:
    rows = []
    for example, slots in zip(batch, layout.slots, strict=True):
        tokens = tuple(layout.tokens[slots].tolist())
        both = (tokens[: example.shared], 0), (tokens, example.shared)
        rows.append([(sequence, start) for sequence, start in both if start < len(sequence)])
    return rows


def _key(kind: str, piece: Piece) -> bytes:
    return hashlib.sha256(repr((kind, piece)).encode()).digest()[:16]
