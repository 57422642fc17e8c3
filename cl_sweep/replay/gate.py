"""The gate: alpha and both lambdas, learned online. Three numbers need no autograd."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from cl_sweep.config.fields import NonNegative, Positive, Share
from cl_sweep.errors import UserError
from cl_sweep.replay.clock import CuedClock, ProbeStep
from cl_sweep.replay.cues import KlCue, PerfCue

BETAS = (0.9, 0.999)
EPSILON = 1e-8
# Two readings always standardise to ±1, give or take rounding, which must not decide which cue is larger.
TIE_TOLERANCE = 1e-9


def sigmoid(x: float) -> float:
    return 0.5 * (1 + math.tanh(x / 2))


def softplus(x: float) -> float:
    return max(x, 0) + math.log1p(math.exp(-abs(x)))


def inverse_softplus(y: float) -> float:
    return y + math.log(-math.expm1(-y))


@dataclass
class Adam:
    values: list[float]
    first: list[float] = field(default_factory=lambda: [0.0] * 3)
    second: list[float] = field(default_factory=lambda: [0.0] * 3)
    steps: int = 0

    def step(self, gradients: list[float], lr: float) -> None:
        self.steps += 1
        for at, gradient in enumerate(gradients):
            self.first[at] += (1 - BETAS[0]) * (gradient - self.first[at])
            self.second[at] += (1 - BETAS[1]) * (gradient**2 - self.second[at])
            mean = self.first[at] / (1 - BETAS[0] ** self.steps)
            spread = math.sqrt(self.second[at] / (1 - BETAS[1] ** self.steps))
            self.values[at] -= lr * mean / (spread + EPSILON)


@dataclass
class Gate(CuedClock):
    weight: NonNegative  # where both lambdas start
    target: Literal["weights", "hidden"] = "weights"  # whose drift the lambdas scale their cues to
    lr: Positive = 0.05
    alpha: Share | None = None  # a number holds alpha there, and only the lambdas learn
    compares: Literal["z", "s"] = "z"  # s compares the scores before they are clipped, and skips ties

    cues = (KlCue(), PerfCue())

    def __post_init__(self) -> None:
        if self.weight == 0:
            raise UserError("The gate needs a lambda above 0, as its lambdas are softplus. For 0, use the baseline.")
        super().__post_init__()
        if self.alpha is not None:
            self.variants = (*self.variants, f"α={self.alpha:g}")
        self.adam = Adam([0.0, inverse_softplus(self.weight), inverse_softplus(self.weight)])

    def learned(self) -> dict[str, float]:
        raw_alpha, kl, perf = self.adam.values
        alpha = sigmoid(raw_alpha) if self.alpha is None else self.alpha
        return {"alpha": alpha, "lambda_kl": softplus(kl), "lambda_perf": softplus(perf)}

    def weights(self) -> dict[str, float]:
        now = self.learned()
        return {"kl": now["alpha"] * now["lambda_kl"], "perf": (1 - now["alpha"]) * now["lambda_perf"]}

    def learn(self, step: ProbeStep) -> dict[str, float]:
        """One Adam step on BCE(alpha, z_kl > z_perf) + sum of ((lambda z - r) / u)^2."""
        raw_alpha, *raw_lambdas = self.adam.values
        cues = step.pushes if self.compares == "z" else step.scores
        lead = cues["kl"] - cues["perf"]
        is_skipped = self.compares == "s" and abs(lead) <= TIE_TOLERANCE
        gradients = [0.0 if is_skipped else sigmoid(raw_alpha) - (lead > TIE_TOLERANCE)]
        drift = step.weight_drift if self.target == "weights" else step.hidden_drift
        for cue, raw in zip(self.cues, raw_lambdas, strict=True):
            push = step.pushes[cue.name]
            gradients.append(2 * (softplus(raw) * push - drift) * push * sigmoid(raw))
        self.adam.step(gradients, self.lr)
        return self.learned()

    def summary(self) -> dict[str, Any]:
        return super().summary() | self.learned()
