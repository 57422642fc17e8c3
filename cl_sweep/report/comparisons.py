"""Paired comparisons: each method against a baseline, and each control against its reference."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

from cl_sweep.errors import UserError
from cl_sweep.report.clock_study import BASELINE, BASELINE_LABEL
from cl_sweep.report.collect import bunch, listed
from cl_sweep.report.groups import Group
from cl_sweep.report.names import folded
from cl_sweep.report.pairing import Paired, pair_up
from cl_sweep.report.power import detectable_difference, more_pairs_needed
from cl_sweep.report.rows import Row
from cl_sweep.report.statistics import LEVEL, PairedTest, holm, verdict
from cl_sweep.report.tuning import method_key, training_key

TOKEN_TOLERANCE = 0.05


@dataclass(frozen=True)
class Question:
    baseline: str | None  # None: the replay baseline, if it is there
    measure: str
    margin: float
    unit: str


@dataclass(frozen=True)
class Comparison:
    row: Row
    against: Row
    question: Question
    paired: Paired
    test: PairedTest
    p_holm: float
    p_equivalent_holm: float
    level: float  # that the smallest p value of its table has to pass

    @property
    def verdict(self) -> str:
        return verdict(self.test.mean, self.p_holm, self.p_equivalent_holm)

    @property
    def detectable(self) -> float:
        return detectable_difference(self.test, self.level)

    @property
    def more_needed(self) -> float:
        return more_pairs_needed(self.test, self.question.margin, self.level)

    @property
    def replayed_tokens_change(self) -> float:
        pairs = self.paired.pairs
        if not pairs:
            return math.nan
        ours, theirs = (sum(pair[side].costs.get("replay_tokens", math.nan) for pair in pairs) for side in (0, 1))
        if theirs == 0:
            return math.inf if ours else 0.0
        return ours / theirs - 1

    @property
    def has_unequal_replay(self) -> bool:
        return round(abs(self.replayed_tokens_change), 12) > TOKEN_TOLERANCE


def baseline_rows(group: Group, wanted: str | None) -> list[Row]:
    """The rows that a label, or else a method's name, stands for. Its case counts only where that tells rows apart."""
    label, name = (wanted, wanted) if wanted else (BASELINE_LABEL, BASELINE)
    return (
        [row for row in group.rows if row.label == label]
        or [row for row in group.rows if row.first.method == name]
        or [row for row in group.rows if folded(row.label) == folded(label) or folded(row.first.method) == folded(name)]
    )


def against_baseline(group: Group, question: Question) -> list[Comparison]:
    baselines = baseline_rows(group, question.baseline)
    choices = listed(f"'{row.label}'" for row in baselines)
    if len({method_key(row.first) for row in baselines}) > 1:
        if question.baseline:
            raise UserError(f"--baseline {question.baseline} could be any of {choices}. Give one of these.")
        group.problems.append(f"No comparison: choose the baseline with --baseline from {choices}.")
        return []
    # In a sweep over training settings, each row meets the baseline that was trained as it was.
    is_swept = len({row.label for row in baselines}) > 1

    def place(row: Row) -> tuple[str, str]:
        return row.stream, training_key(row.first) if is_swept else ""

    at = {place(row): row for row in baselines}
    streams = {row.stream for row in baselines}
    if alone := [row.label for row in group.rows if row.stream in streams and place(row) not in at]:
        group.problems.append(
            f"No comparison for {listed(alone, '; ')}: the baseline has several training settings, and not theirs. "
            f"Choose one with --baseline from {choices}."
        )
    return _compare([(row, at[place(row)]) for row in group.rows if at.get(place(row), row) is not row], question)


def against_references(group: Group, question: Question) -> list[Comparison]:
    """A control's passes are those of the reference that was trained as the control was."""
    rows = bunch(group.rows, lambda row: (row.stream, training_key(row.first), method_key(row.first)))
    pairs = [
        (row, reference)
        for row in group.rows
        if (match := row.first.method_settings.get("match"))
        for reference in rows.get((row.stream, training_key(row.first), json.dumps(match, sort_keys=True)), ())
    ]
    return _compare(pairs, question)


def _compare(pairs: Sequence[tuple[Row, Row]], question: Question) -> list[Comparison]:
    paired = [pair_up(row, other, question.measure, question.unit) for row, other in pairs]
    tests = [each.test(question.margin) for each in paired]
    p_values, p_equivalent = holm([test.p for test in tests]), holm([test.p_equivalent for test in tests])
    level = LEVEL / max(1, sum(not math.isnan(test.p) for test in tests))
    return [
        Comparison(row, other, question, paired[at], tests[at], p_values[at], p_equivalent[at], level)
        for at, (row, other) in enumerate(pairs)
    ]


def baseline_name(comparisons: Sequence[Comparison]) -> str:
    labels = list(dict.fromkeys(comparison.against.label for comparison in comparisons))
    return labels[0] if len(labels) == 1 else f"{labels[0].partition(' [')[0]} with the same training settings"
