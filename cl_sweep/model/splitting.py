"""Working through a batch in parts that fit the device's memory."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from cl_sweep.data.encoding import Example
from cl_sweep.errors import is_out_of_memory

log = logging.getLogger(__name__)
T = TypeVar("T")


class Splitter:
    def __init__(self, release: Callable[[], bool]) -> None:
        self.release = release
        self.fitting: dict[str, int] = {}  # by kind of work: the padded tokens that fitted once memory had run out

    def in_parts(
        self,
        kind: str,
        batch: Sequence[Example],
        work: Callable[[range], T],
        size: int | None = None,
        reset: Callable[[], Any] = lambda: None,
    ) -> list[T]:
        """Starts over with halved parts whenever memory runs out, and begins later batches at the size that fitted."""
        count = len(batch)
        longest = max((_tokens(example, kind) for example in batch), default=1)
        size = max(1, int(min(size or count, count, self.fitting.get(kind, math.inf) / longest)))
        while True:
            reset()
            try:
                return [work(range(start, min(start + size, count))) for start in range(0, count, size)]
            except RuntimeError as error:
                if not is_out_of_memory(error) or (not (had_graphs := self.release()) and size == 1):
                    raise
            # Outside the handler, whose traceback keeps the failed attempt's tensors alive.
            torch.cuda.empty_cache()
            if had_graphs:
                log.info("Out of memory: the CUDA graphs gave up theirs")
            else:
                size = (size + 1) // 2
                self.fitting[kind] = size * longest
                log.info("Out of memory: taking %d examples of this length at a time from now on", size)


def _tokens(example: Example, kind: str) -> int:
    return len(example.prompt) + (example.max_new_tokens if kind == "decode" else len(example.answer))
