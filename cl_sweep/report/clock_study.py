"""The only methods that the tables know by name: the drift-clock study's rows, and the reference of forward transfer.

No other table needs a method's name, so a new method is never entered here.
"""

import re
from typing import Any

from cl_sweep.report.finished import Run
from cl_sweep.report.names import folded

BASELINE, BASELINE_LABEL = "baseline", "Replay baseline"
GATE = "gate"
ROWS = ("none", BASELINE, "fixed", GATE)
PER_TASK = "per_task"
NAMES = {"no replay": "none", folded(BASELINE_LABEL): BASELINE, "combined gate": GATE, "per-task lora": PER_TASK}
FIXED_CUE = re.compile(r"(\w+) (?:λ|lambda)=(\d+(?:\.\d+)?)")


def has_fixed_cue(run: Run) -> bool:
    return {"cue", "lambda"} <= run.schedule.keys()


def row_rank(run: Run) -> tuple[Any, ...]:
    """The study's rows come first. All others have one rank, and so follow in the order of their labels."""
    name = "fixed" if has_fixed_cue(run) else run.method
    if name not in ROWS or run.added_schedule:
        return (len(ROWS),)
    return ROWS.index(name), run.schedule.get("cue", ""), run.schedule.get("lambda", 0)


def read_label(label: str) -> tuple[str, dict[str, Any]]:
    """The method's name and its schedule's summary, for a scores file, which has labels only."""
    name = folded(label)
    cue = FIXED_CUE.fullmatch(name)
    return NAMES.get(name, name), {"cue": cue[1], "lambda": float(cue[2])} if cue else {}
