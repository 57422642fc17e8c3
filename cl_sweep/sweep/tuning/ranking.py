"""A contest's candidates by their OP on the holdout. No final run is ever read here."""

import re
from typing import Any

import pandas as pd

from cl_sweep.console import aligned, counted
from cl_sweep.files import read_note, write_atomically
from cl_sweep.model.files import model_name
from cl_sweep.store.differences import as_typed
from cl_sweep.store.folder import readable_name
from cl_sweep.store.planned import PlannedRun
from cl_sweep.sweep.tuning.contests import Contest

# A candidate has the last of these that applies to one of its trials.
FAULTS = ["", "not finished", "failed twice", "diverged"]


class Ranking:
    """For a contest with trials. It has a winner only once all have had their turn: a lost node is no lost contest."""

    def __init__(self, contest: Contest) -> None:
        self.contest, self.name, self.candidates = contest, contest.name, contest.candidates
        rows = [{"candidate": at, **_outcome(run)} for at, one in enumerate(self.candidates) for run in one.trials]
        trials = pd.DataFrame(rows, columns=["candidate", "op", "bwt", "fault"]).astype({"op": float, "bwt": float})
        table = trials.groupby("candidate").agg({"op": "mean", "bwt": "mean", "fault": "max"})
        table.loc[table["fault"] > 0, ["op", "bwt"]] = float("nan")
        # Rounded, so that the same scores in another order are a tie. Stable, so that the first in the grid wins it.
        self.table = table.round(9).sort_values("op", ascending=False, kind="stable")
        self.is_open = bool((table["fault"] == FAULTS.index("not finished")).any())
        self.winner = None if self.is_open or table["fault"].all() else self.candidates[self.table.index[0]]

    def lines(self) -> list[str]:
        keys = list(dict.fromkeys(key for candidate in self.candidates for key in candidate.values))
        rows = [[*keys, "OP", "BWT", ""]]
        for at, op, bwt, fault in self.table.itertuples():
            candidate = self.candidates[at]
            values = [as_typed(candidate.values.get(key, "")) for key in keys]
            scores = ["" if pd.isna(score) else f"{score:.2f}" for score in (op, bwt)]
            rows.append([*values, *scores, "winner" if candidate is self.winner else FAULTS[fault]])
        settings, count = self.candidates[0].trials[0].settings, len(self.candidates[0].trials)
        examples = counted(min(settings.eval.limit or settings.data.holdout, settings.data.holdout), "held-out example")
        runs = f"the mean of {count} runs" if count > 1 else f"order {settings.order}, seed {settings.seed}"
        heading = f"{self.name}, {len(self.candidates)} settings on {examples} of each task ({runs}):"
        table = [f"  {line}" for line in aligned(rows, text_columns=len(keys))]
        return [heading, *table, *(f"Warning: {self.name}: {warning}" for warning in self._warnings())]

    def _warnings(self) -> list[str]:
        if self.winner is None:
            return []
        found = []
        if (ties := (self.table["op"] == self.table["op"].max()).sum()) > 1:
            found.append(f"{ties} settings tie for the best OP, and the first of them in the grid is taken.")
        for key, step in self.contest.beyond(self.winner).items():
            edge, advice = as_typed(self.winner.values[key]), f"{as_typed(step)} may be better. Raise --extend"
            found.append(f"the winner's {key}={edge} lies at the edge of the grid, so {advice}.")
        return found

    def keep(self) -> None:
        """Beside the final runs, as nobody reads the log of the job that chose them. Other streams' rankings stay."""
        finals = self.candidates[0].finals
        path = finals[0].settings.study_dir / "tuning" / f"{readable_name([self.name.removeprefix('method=')])}.txt"
        heading = f"== {'; '.join(sorted({', '.join(setting_of(run)) for run in finals}))} =="
        parts = re.split(r"(?m)^(?=== )", path.read_text(encoding="utf-8")) if path.is_file() else []
        others = "".join(part for part in parts if not part.startswith(heading))
        write_atomically(path, "\n".join([others + heading, *self.lines(), ""]).encode())


def setting_of(run: PlannedRun) -> tuple[str, str, str]:
    """A winner is one only there."""
    return run.settings.stream.name, model_name(run.settings.model), run.settings.recipe


def has_diverged(run: PlannedRun) -> bool:
    """Unlike other failures, that is the setting's own fault, and would come again."""
    is_own = run.folder.has_failed and run.folder.diverged_path.exists()
    return is_own or (run.reference is not None and has_diverged(run.reference))


def _outcome(run: PlannedRun) -> dict[str, Any]:
    result = read_note(run.folder.result_path)
    if "op" in result:
        return {"op": result["op"], "bwt": result["bwt"], "fault": 0}
    # Once may be the node's fault. Numbers do not count: out of memory, for one, says how many bytes were free.
    causes = [re.sub(r"\d+", "", cause) for cause in read_note(run.folder.state_path).get("failures", [])]
    is_twice = run.folder.has_failed and len(causes) == 2 and causes[0] == causes[1]
    return {"fault": FAULTS.index("diverged" if has_diverged(run) else "failed twice" if is_twice else "not finished")}
