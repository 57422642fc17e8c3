"""What a section's tables come to, in a few sentences for each stream."""

import math
from collections.abc import Iterator, Sequence
from statistics import median

from cl_sweep.console import counted
from cl_sweep.report.collect import bunch, listed
from cl_sweep.report.comparisons import Comparison, baseline_name
from cl_sweep.report.power import POWER
from cl_sweep.report.ranking import advantage
from cl_sweep.report.rows import Block, Row, describe_trials
from cl_sweep.report.sections import Section
from cl_sweep.report.statistics import CANNOT_TELL, LEVEL, MIN_PAIRS
from cl_sweep.report.table import how_many, number
from cl_sweep.report.tables.summaries import never_learned

NAMED = 3
UNIT_NAMES = {"pair": "pairs of runs", "order": "orders"}


def findings(section: Section) -> dict[str, list[str]]:
    """By stream."""
    found = {}
    for stream, rows in bunch(section.group.rows, lambda row: row.stream).items():
        blocks = [block for block in section.blocks if block.stream == stream]
        comparisons = [each for each in section.comparisons if each.row.stream == stream]
        found[stream] = [
            *_leader(section, blocks[0]),
            *_verdicts(comparisons),
            *_power(comparisons),
            *_variance(section, stream),
            *_doubts(rows, comparisons, section.group.tuned_keys),
        ]
    return found


def _leader(section: Section, block: Block) -> Iterator[str]:
    measure = section.ranking.question.measure
    name, runs = measure.upper(), counted(len(block.rows[0].runs), "run")
    marks = section.ranking.marks(block.rows, measure)
    if not marks:
        for row in [row for row in block.rows if not math.isnan(row.mean(measure))][:NAMED]:
            yield f"{_name(row.label)} has a mean {name} of {number(row.mean(measure))}, from {runs}."
        return

    best = [row for row, mark in marks.items() if mark == "best"]
    ranked = [row for row in block.rows if not advantage(row) and not math.isnan(row.mean(measure))]
    lead = (
        f"{_names(best)} {_agree(best, 'has', 'have')} the highest {name}, {number(best[0].mean(measure))}, "
        f"of {len(ranked)} methods on {describe_trials(block.rows[0])}."
    )
    ties = [row for row, mark in marks.items() if mark == "tie"]
    if len(best) == len(ranked):
        others = ""
    elif not ties:
        others = " The runs show every other one to be lower."
    elif len(best) + len(ties) == len(ranked):
        others = " The runs do not show any other one to be lower."
    else:
        others = f" The runs show the others to be lower, except {_names(ties)}."
    references = [f"{_name(row.label)} ({reason})" for row in block.rows if (reason := advantage(row))]
    yield lead + others + (f" Not ranked: {listed(references, most=NAMED)}." if references else "")


def _verdicts(comparisons: Sequence[Comparison]) -> Iterator[str]:
    if not comparisons:
        return
    baseline, question = _name(baseline_name(comparisons)), comparisons[0].question
    shown = [each for each in comparisons if each.p_holm < LEVEL]
    for direction, sign in (("Better", 1), ("Worse", -1)):
        found = sorted((each for each in shown if sign * each.test.mean > 0), key=lambda each: -abs(each.test.mean))
        if found:
            methods = listed(map(_with_interval, found), "; ", NAMED)
            yield f"{direction} than {baseline} in {question.measure.upper()}: {methods}."
    if equivalent := [each.row for each in comparisons if each.verdict == "equivalent"]:
        yield f"Equivalent to {baseline}, within ±{question.margin:g}: {_names(equivalent)}."
    if undecided := [each.row for each in comparisons if each.verdict == CANNOT_TELL]:
        rest = "other" if len(undecided) == len(comparisons) else "remaining"
        which = _names(undecided) if len(undecided) <= NAMED else f"the {len(undecided)} {rest} methods"
        yield f"The runs cannot tell whether {which} {_agree(undecided, 'differs', 'differ')} from {baseline}."


def _with_interval(comparison: Comparison) -> str:
    test = comparison.test
    mean, low, high = (number(value, sign=True) for value in (test.mean, test.low, test.high))
    return f"{_name(comparison.row.label)}, {mean} (95% interval {low} to {high})"


def _power(comparisons: Sequence[Comparison]) -> Iterator[str]:
    undecided = [each for each in comparisons if each.verdict == CANNOT_TELL]
    if not undecided:
        return
    question, units = undecided[0].question, UNIT_NAMES[undecided[0].question.unit]
    if tested := [each for each in undecided if not math.isnan(each.test.p)]:
        sizes = _span([number(size, 1) for size in sorted(each.detectable for each in tested)])
        more = _span([how_many(needed) for needed in sorted(each.more_needed for each in tested)])
        remedy = f"To show the margin of {question.margin:g} would take about {more} more {units}."
        if more == "0":
            remedy = f"That is within the margin of {question.margin:g} already, and the estimate is smaller still."
        yield (
            f"With {POWER:.0%} power, they could have shown a difference of {sizes} points"
            f"{', depending on the method' if len(tested) > 1 else ''}. {remedy}"
        )
    if untested := len(undecided) - len(tested):
        yield (
            f"{counted(untested, 'comparison has', 'comparisons have')} no test, which needs at least {MIN_PAIRS} "
            f"{units} whose differences vary."
        )


def _variance(section: Section, stream: str) -> Iterator[str]:
    shares = [split.examples_share for each, split in section.variances if each.row.stream == stream]
    if shares := [share for share in shares if not math.isnan(share)]:
        which = "the difference" if len(shares) == 1 else "the median difference"
        yield (
            f"More evaluated examples would remove up to {median(shares):.0%} of the variance of {which}; "
            "only more seeds or orders would remove the rest."
        )


def _doubts(rows: Sequence[Row], comparisons: Sequence[Comparison], tuned_keys: Sequence[str]) -> Iterator[str]:
    if tuned_keys:
        yield f"The methods also differ in {listed(tuned_keys)}, which is fair only if each was tuned alike."
    if unequal := [each.row for each in comparisons if each.p_holm < LEVEL and each.has_unequal_replay]:
        yield f"The amount of replay differs too for {_names(unequal)}, and may explain the difference."
    if tasks := never_learned(rows):
        yield (
            f"Some runs were at chance level or near 0 on {listed(tasks, most=NAMED)} even just after training, "
            "which makes their BWT look better than it is."
        )


def _name(label: str) -> str:
    """A comma in a label would run into the sentence."""
    return f"“{label}”" if "," in label else label


def _names(rows: Sequence[Row]) -> str:
    names = [_name(row.label) for row in rows]
    if len(names) > NAMED + 1:
        names[NAMED:] = [f"{len(names) - NAMED} others"]
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


def _agree(rows: Sequence[Row], singular: str, plural: str) -> str:
    return singular if len(rows) == 1 else plural


def _span(ascending: Sequence[str]) -> str:
    return ascending[0] if ascending[0] == ascending[-1] else f"{ascending[0]} to {ascending[-1]}"
