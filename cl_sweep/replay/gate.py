"""The gate: alpha and both lambdas, learned online. Three numbers need no autograd."""

import math
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, validate_call

from cl_sweep.config.fields import STRICT, NonNegative, Positive
from cl_sweep.errors import UserError
from cl_sweep.replay.cues import KlCue, PerfCue
from cl_sweep.replay.mixers import Mixer, ProbeStep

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


class Gate(Mixer):
    cues = (KlCue(), PerfCue())

    @validate_call(config=STRICT)
    def __init__(
        self,
        weight: NonNegative,
        target: Literal["weights", "hidden"],
        lr: Positive,
        alpha: Annotated[NonNegative, Field(le=1)] | None = None,
        compares: Literal["z", "s"] = "s",  # for a stored config without the key; the method's file has z
    ) -> None:
        if weight == 0:
            raise UserError(
                "method=gate needs a lambda above 0, as its lambdas are softplus. For 0, use method=baseline."
            )
        self.target = target
        self.lr = lr
        self.compares = compares
        self.fixed_alpha = alpha
        self.variants = () if alpha is None else (f"α={alpha:g}",)
        self.adam = Adam([0.0, inverse_softplus(weight), inverse_softplus(weight)])

    def learned(self) -> dict[str, float]:
        raw_alpha, kl, perf = self.adam.values
        alpha = sigmoid(raw_alpha) if self.fixed_alpha is None else self.fixed_alpha
        return {"alpha": alpha, "lambda_kl": softplus(kl), "lambda_perf": softplus(perf)}

    def weights(self) -> dict[str, float]:
        now = self.learned()
        return {"kl": now["alpha"] * now["lambda_kl"], "perf": (1 - now["alpha"]) * now["lambda_perf"]}

    def learn(self, step: ProbeStep) -> None:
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

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.adam)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.adam = Adam(**state)
