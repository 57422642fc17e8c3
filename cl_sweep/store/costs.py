"""What a part of a run cost."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass
class Cost:
    """Tokens are whole examples (prompt, answer and stop token), whatever padding or sharing computed them."""

    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0

    def add(self, examples: Iterable[Any], seconds: float, steps: int = 1) -> None:
        self.steps += steps
        self.tokens += sum(example.length for example in examples)
        self.seconds += seconds

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.steps + other.steps, self.tokens + other.tokens, self.seconds + other.seconds)

    def __sub__(self, other: "Cost") -> "Cost":
        return Cost(self.steps - other.steps, self.tokens - other.tokens, self.seconds - other.seconds)
