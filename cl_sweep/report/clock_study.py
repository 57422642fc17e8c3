"""The methods that the general tables know by name: the drift-clock study's, and the reference of forward transfer."""

import re
from typing import Any

from cl_sweep.report.runs import folded

BASELINE, BASELINE_LABEL = "baseline", "Replay baseline"
GATE, PER_TASK = "gate", "per_task"
ROWS = ("none", BASELINE, "fixed", GATE)
NAMES = {"no replay": "none", folded(BASELINE_LABEL): BASELINE, "combined gate": GATE, "per-task lora": PER_TASK}
FIXED_CUE = re.compile(r"(\w+) (?:λ|lambda)=(\d+(?:\.\d+)?)")


def has_fixed_cue(summary: dict[str, Any]) -> bool:
    return {"cue", "lambda"} <= summary.keys()


def row_rank(run: Any) -> tuple[Any, ...]:
    """The study's rows come first. All others have one rank, and so follow in the order of their labels."""
    name = "fixed" if has_fixed_cue(run.summary) else run.method
    if name not in ROWS or run.is_combined:
        return (len(ROWS),)
    return ROWS.index(name), run.summary.get("cue", ""), run.summary.get("lambda", 0)


def read_label(label: str) -> dict[str, Any]:
    """The fields of a run that a scores file, which has labels only, gives away."""
    name, cue = NAMES.get(folded(label), folded(label)), FIXED_CUE.fullmatch(folded(label))
    summary = {"cue": cue[1], "lambda": float(cue[2])} if cue else {}
    return {"method": name, "summary": summary, "recorded": {"told_the_task": 1.0} if name == PER_TASK else {}}
