"""A contest's candidates by their OP on the holdout. No final run is ever read here."""

import re
from dataclasses import dataclass
from statistics import fmean

from cl_sweep.console import aligned, counted
from cl_sweep.errors import UserError
from cl_sweep.files import read_note
from cl_sweep.store.planned import PlannedRun
from cl_sweep.sweep.swept import as_typed
from cl_sweep.sweep.tuning.contests import Candidate, Contest

SIGNS_OF_DIVERGENCE = ("not finite", "a lower train.lr")
DIGITS = 9  # two means of the same scores in another order are a tie


@dataclass(frozen=True)
class Standing:
    candidate: Candidate
    op: float | None = None
    bwt: float | None = None
    has_diverged: bool = False
    failure: str = ""  # the cause, where one of its runs has failed twice alike


class Ranking:
    def __init__(self, contest: Contest) -> None:
        self.contest = contest
        standings = list(map(_standing, contest.candidates))
        # Stable, so the first in the grid wins a tie.
        self.standings = sorted(standings, key=lambda one: (one.op is None, -round(one.op or 0, DIGITS)))

    @property
    def winner(self) -> Candidate | None:
        """Only once all have had their turn: a candidate that lost its node has not lost the contest."""
        best = self.standings[0]
        if not self.contest.trials:
            return best.candidate
        return best.candidate if best.op is not None and not self.unfinished else None

    @property
    def unfinished(self) -> list[Candidate]:
        return [one.candidate for one in self.standings if one.op is None and not (one.has_diverged or one.failure)]

    def lines(self) -> list[str]:
        if not self.contest.trials:
            return []
        trials = self.contest.candidates[0].trials
        settings, keys = trials[0].settings, self._keys()
        rows = [[*keys, "OP", "BWT", ""]]
        for one in self.standings:
            values = [as_typed(one.candidate.values[key]) if key in one.candidate.values else "" for key in keys]
            scores = ["" if score is None else f"{score:.2f}" for score in (one.op, one.bwt)]
            why = "diverged" if one.has_diverged else "failed" if one.failure else "not finished" * (one.op is None)
            rows.append([*values, *scores, "winner" if one.candidate is self.winner else why])
        examples = min(settings.eval.limit or settings.data.holdout, settings.data.holdout)
        runs = f"the mean of {len(trials)} runs" if len(trials) > 1 else f"order {settings.order}, seed {settings.seed}"
        return [
            f"{self.contest.name}, on {counted(examples, 'held-out example')} of each task ({runs}):",
            *(f"  {line}" for line in aligned(rows, text_columns=len(keys))),
        ]

    def warnings(self) -> list[str]:
        name, winner = self.contest.name, self.winner
        if not self.contest.trials:
            return [f"{name} has one setting only, and runs untuned. Type a grid, or give its file a default_grid."]
        if winner is None:
            return []
        found = [
            f"{name}: {one.candidate.name} is left out, as it failed twice: {one.failure.splitlines()[0]}"
            for one in self.standings
            if one.failure
        ]
        scores = [round(one.op, DIGITS) for one in self.standings if one.op is not None]
        if (ties := scores.count(scores[0])) > 1:
            found.append(f"{name}: {ties} settings tie for the best OP, and the first of them in the grid is taken.")
        for key, value in winner.values.items():
            tried = [candidate.values.get(key) for candidate in self.contest.candidates]
            numbers = {number for number in tried if type(number) in (int, float) and number is not None}
            # Below 0 there is nothing to try.
            if type(value) in (int, float) and value and len(numbers) > 1 and value in (min(numbers), max(numbers)):
                side = "lower" if value == min(numbers) else "higher"
                found.append(
                    f"{name}: the winner's {key}={as_typed(value)} lies at the edge of the grid, "
                    f"so a {side} value may be better."
                )
        return found

    def why_undecided(self) -> str:
        if self.unfinished:
            number = counted(len(self.unfinished), "setting has", "settings have")
            return f"{self.contest.name} has no winner yet, as {number} not finished. The same command goes on."
        if failure := next((one.failure for one in self.standings if one.failure), ""):
            return f"{self.contest.name} has no winner, as no setting can finish: {failure.splitlines()[0]}"
        return f"{self.contest.name} has no winner, as every setting diverged. Try a lower train.lr."

    def _keys(self) -> list[str]:
        return list(dict.fromkeys(key for candidate in self.contest.candidates for key in candidate.values))


def has_diverged(run: PlannedRun) -> bool:
    """Unlike other failures, that is the setting's own fault, and would come again."""
    if run.folder.is_finished:
        return False
    note = read_note(run.folder.state_path)
    is_own = note.get("state") == "failed" and any(sign in str(note.get("detail")) for sign in SIGNS_OF_DIVERGENCE)
    return is_own or (run.reference is not None and has_diverged(run.reference))


def _repeated_failure(run: PlannedRun) -> str:
    """Once may be the node's fault. The run is still tried by each command, in case twice was too."""
    note = {} if run.folder.is_finished else read_note(run.folder.state_path)
    causes = note.get("failures", []) if note.get("state") == "failed" else []
    # Out of memory, for one, says how many bytes were free.
    return causes[1] if len(causes) == 2 and len({re.sub(r"\d+", "", cause) for cause in causes}) == 1 else ""


def _standing(candidate: Candidate) -> Standing:
    if any(map(has_diverged, candidate.trials)):
        return Standing(candidate, has_diverged=True)
    if failure := next(filter(None, map(_repeated_failure, candidate.trials)), ""):
        return Standing(candidate, failure=failure)
    try:
        results = [run.folder.read_result() for run in candidate.trials]
        bwts = [result["bwt"] for result in results]
        return Standing(candidate, fmean(result["op"] for result in results), None if None in bwts else fmean(bwts))
    except (UserError, KeyError, TypeError, ValueError):  # none yet, or a damaged one, which its status reports
        return Standing(candidate)
