"""All randomness is derived from (seed, purpose, task, step or pass), so no random state is ever saved."""

import hashlib
import json
import random
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def derive_seed(*key: int | str) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(key).encode()).digest()[:8], "big") >> 1


def shuffled(items: Iterable[T], *key: int | str) -> list[T]:
    # Python promises a stable sequence for random() alone, not for shuffle().
    draw = random.Random(derive_seed(*key)).random
    return sorted(items, key=lambda _: draw())
