"""The tables of paired comparisons, with their power, and of where a difference's variance comes from."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from cl_sweep.report.comparisons import TOKEN_TOLERANCE, Comparison, baseline_name
from cl_sweep.report.groups import Group
from cl_sweep.report.power import POWER, detectable_difference, more_pairs_needed
from cl_sweep.report.statistics import CANNOT_TELL, LEVEL, MIN_PAIRS
from cl_sweep.report.table import NO_VALUE, Table, how_many, number
from cl_sweep.report.variance import VarianceSplit

UNITS = {
    "pair": "The unit of replication is one order with one seed, so a verdict is about these orders only.",
    "order": "The unit of replication is a task order, averaged over the seeds that both methods have.",
}
HEADER = ["Stream", "Method", "Verdict", "Difference", "95% interval", "p", "p, equivalence", "n"]


def comparisons_table(group: Group, comparisons: Sequence[Comparison]) -> Table | None:
    if not comparisons:
        return None
    title = f"{comparisons[0].question.measure.upper()} against {baseline_name(comparisons)}"
    table = _table("comparisons", title, comparisons)
    if group.tuned_keys:
        table.notes.append(f"The methods also differ in {', '.join(group.tuned_keys)}.")
    return table


def controls_table(comparisons: Sequence[Comparison]) -> Table | None:
    if not comparisons:
        return None
    measure = comparisons[0].question.measure.upper()
    title = f"Timing or amount? {measure} of each control against the method whose passes it spends"
    return _table("controls", title, comparisons)


def _table(name: str, title: str, comparisons: Sequence[Comparison]) -> Table:
    question, level = comparisons[0].question, comparisons[0].level
    notes = [
        f"Paired by order and seed. {UNITS[question.unit]} "
        f"With fewer than {MIN_PAIRS} units, or no spread between them, there is no test.",
        "Both p values are Holm-corrected over this table; the intervals are not. "
        f"The margin of equivalence is ±{question.margin:g}.",
    ]
    shows_power = any(map(_is_undecided, comparisons))
    if shows_power:
        notes.append(
            f"Detectable is the smallest true difference that these n units would show with {POWER:.0%} power, at this "
            f"table's corrected level of {level:.2g}. More n is how many more would bring it down to the margin. "
            "Both rest on the spread seen so far, and are rough for a small n."
        )
    if any(comparison.has_unequal_replay for comparison in comparisons):
        notes.append(f"! Replayed tokens differ by over {TOKEN_TOLERANCE:.0%}: the amount may explain a difference.")
    header = [*HEADER, *(["Detectable", "More n"] if shows_power else []), "Replayed tokens"]
    rows = [[*_test_cells(each), *(_power_cells(each) if shows_power else []), _tokens(each)] for each in comparisons]
    return Table(name, title, header, rows, 3, pd.DataFrame(map(_values, comparisons)), notes)


def _is_undecided(comparison: Comparison) -> bool:
    return comparison.verdict == CANNOT_TELL and not math.isnan(comparison.test.p)


def _test_cells(comparison: Comparison) -> list[str]:
    test = comparison.test
    return [
        comparison.row.stream,
        comparison.row.label,
        comparison.verdict,
        number(test.mean, sign=True),
        NO_VALUE if math.isnan(test.low) else f"[{number(test.low, sign=True)}, {number(test.high, sign=True)}]",
        _p(comparison.p_holm),
        _p(comparison.p_equivalent_holm),
        str(test.pairs),
    ]


def _power_cells(comparison: Comparison) -> list[str]:
    if not _is_undecided(comparison):
        return [NO_VALUE, NO_VALUE]
    return [number(comparison.detectable, 1), how_many(comparison.more_needed)]


def _values(comparison: Comparison) -> dict[str, Any]:
    question, test = comparison.question, comparison.test
    return {
        "stream": comparison.row.stream,
        "method": comparison.row.label,
        "against": comparison.against.label,
        "measure": question.measure,
        "unit": question.unit,
        "margin": question.margin,
        "pairs": test.pairs,
        "difference": test.mean,
        "low": test.low,
        "high": test.high,
        "p": test.p,
        "p_equivalent": test.p_equivalent,
        "replayed_tokens_change": comparison.replayed_tokens_change,
        "p_holm": comparison.p_holm,
        "p_equivalent_holm": comparison.p_equivalent_holm,
        "verdict": comparison.verdict,
        "difference_std": test.spread,
        "detectable": comparison.detectable,
        "more_pairs": comparison.more_needed,
        "detectable_uncorrected": detectable_difference(test, LEVEL),
        "more_pairs_uncorrected": more_pairs_needed(test, question.margin, LEVEL),
    }


def _p(value: float) -> str:
    return "<0.001" if value < 0.001 else number(value, 3)


def _tokens(comparison: Comparison) -> str:
    change = comparison.replayed_tokens_change
    if math.isnan(change):
        return NO_VALUE
    text = "more" if math.isinf(change) else f"{change:+z.1%}"
    return f"{text} !" if comparison.has_unequal_replay else text


def variance_table(splits: Sequence[tuple[Comparison, VarianceSplit]]) -> Table | None:
    if not splits:
        return None
    values: list[dict[str, Any]] = [
        {
            "stream": comparison.row.stream,
            "method": comparison.row.label,
            "against": comparison.against.label,
            "measure": comparison.question.measure,
            "difference": comparison.test.mean,
            "standard_error": math.sqrt(split.examples + split.seeds),
            "variance_examples": split.examples,
            "variance_seeds": split.seeds,
            "examples_share": 100 * split.examples_share,
            "pairs": comparison.test.pairs,
        }
        for comparison, split in splits
    ]
    rows = [
        [
            row["stream"],
            row["method"],
            number(row["difference"], sign=True),
            number(row["standard_error"]),
            number(row["examples_share"], 0),
            number(100 - row["examples_share"], 0),
            str(row["pairs"]),
        ]
        for row in values
    ]
    comparisons = [comparison for comparison, _ in splits]
    measure = comparisons[0].question.measure.upper()
    notes = [
        "Examples is the share of the difference's variance that more evaluated examples would remove. Seeds is the "
        "share that only more seeds or orders would. Both are estimated from the stored predictions.",
        "This standard error also counts the choice of evaluated examples. The comparisons' intervals do not, since "
        "all runs are evaluated on the same ones.",
    ]
    header = ["Stream", "Method", "Difference", "Standard error", "Examples, %", "Seeds, %", "n"]
    title = f"More examples or more seeds? The variance of {measure} against {baseline_name(comparisons)}"
    return Table("variance", title, header, rows, 2, pd.DataFrame(values), notes)
