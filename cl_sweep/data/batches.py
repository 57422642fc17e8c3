"""Which examples go together: seeded batches for training, length-sorted ones for scoring."""

import math
from collections.abc import Sequence
from functools import lru_cache

from cl_sweep.data.encoding import Example
from cl_sweep.seeds import shuffled


def count_steps(examples: int, batch_size: int, epochs: int) -> int:
    return epochs * math.ceil(examples / batch_size)


def nth_batch(examples: Sequence[Example], batch_size: int, index: int, *key: int | str) -> list[Example]:
    """Batch `index` (from 0) of endless epochs, each shuffled anew. An epoch's last batch may be short."""
    epoch, within = divmod(index, count_steps(len(examples), batch_size, epochs=1))
    order = _epoch_order(len(examples), (*key, epoch))
    return [examples[row] for row in order[within * batch_size : (within + 1) * batch_size]]


@lru_cache(maxsize=4)
def _epoch_order(size: int, key: tuple[int | str, ...]) -> list[int]:
    return shuffled(range(size), *key)


def nth_torch_batch(examples: Sequence[Example], batch_size: int, index: int, seed: int) -> list[Example]:
    """The same in the order of torch's DistributedSampler, with the rows of all devices together."""
    epoch, within = divmod(index, count_steps(len(examples), batch_size, epochs=1))
    order = _torch_order(len(examples), seed + epoch)
    return [examples[row] for row in order[within * batch_size : (within + 1) * batch_size]]


@lru_cache(maxsize=4)
def _torch_order(size: int, seed: int) -> list[int]:
    import torch

    # A shared first task asks for its batches while torch refuses all work.
    with torch._C.DisableTorchFunction():
        return torch.randperm(size, generator=torch.Generator().manual_seed(seed)).tolist()


def scoring_batches(examples: Sequence[Example], token_budget: int) -> list[list[int]]:
    """Row numbers, longest prompts first, in batches whose padded cache stays within the budget."""
    batches: list[list[int]] = []
    room, longest = 0, max((len(example.answer) for example in examples), default=0)
    for row in sorted(range(len(examples)), key=lambda row: -len(examples[row].prompt)):
        if room == 0:
            reply = longest if examples[row].is_raw_text else examples[row].max_new_tokens
            room = max(1, token_budget // (len(examples[row].prompt) + reply))
            batches.append([])
        batches[-1].append(row)
        room -= 1
    return batches
