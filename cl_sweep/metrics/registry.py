"""A metric by its name: one of ours, or the dotted path of the user's own function."""

import inspect
import math
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from numbers import Real
from statistics import fmean

from cl_sweep.errors import UserError, did_you_mean, first_line
from cl_sweep.metrics.scorers import SCORERS, folded, without_punctuation

Metric = str
Scorer = Callable[..., float]

MAX_LABELS = 200
PERPLEXITY = "perplexity"  # of raw text, which has losses and no outputs
# Raise one when a fix changes its scores.
VERSIONS = {"final_number": 2}
# By the value of eval.normalize.
EXACT_MATCHES = {"case": "exact_match", "punctuation": "exact_match_no_punctuation", "none": "identical"}
SIGNATURE = "A metric is a function of (output, references) or (output, references, source) that returns 0 to 100."


def is_own(metric: Metric) -> bool:
    return "." in metric


def gives_a_right_answer_100(metric: Metric) -> bool:
    """SARI measures against the input too."""
    return not is_own(metric) and metric != "sari"


def normalized(metric: Metric, normalize: str | None, answers: Iterable[str] = ()) -> Metric:
    """Punctuation counts in numbers and symbols, and where it tells labels apart. A full stop does not."""
    metric = EXACT_MATCHES[normalize] if normalize and metric in EXACT_MATCHES.values() else metric
    if metric != EXACT_MATCHES["punctuation"]:
        return metric
    distinct = {" ".join(folded(answer).removesuffix(".").split()) for answer in answers}
    has_signs = any(without_punctuation(it) != it and not any(map(str.isalpha, it)) for it in distinct)
    # Among many answers, some may well differ in a comma alone.
    merges = len(set(map(without_punctuation, distinct))) < len(distinct) <= MAX_LABELS
    return EXACT_MATCHES["case"] if has_signs or merges else metric


@cache
def reads_source(scorer: Scorer) -> bool:
    return "source" in inspect.signature(scorer).parameters


def find_scorer(metric: Metric) -> Scorer:
    if metric == PERPLEXITY:
        raise UserError("perplexity cannot score an output. It is the metric of a task of raw text, which has none.")
    if not is_own(metric):
        if metric not in SCORERS:
            raise UserError(
                f"There is no metric '{metric}'.{did_you_mean(metric, [*SCORERS, PERPLEXITY])}\n"
                f"Choose from {', '.join(SCORERS)}, or name your own by `_target_`."
            )
        return SCORERS[metric]
    try:
        scorer = pkgutil.resolve_name(metric)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise UserError(
            f"Cannot import the metric {metric}: {first_line(error)}.\n"
            "Its module must be in the --config-dir, or installed."
        ) from error
    if not inspect.isfunction(scorer):
        raise UserError(f"The metric {metric} is no function. {SIGNATURE}")
    return scorer


def score_answer(metric: Metric, output: str, references: Sequence[str], source: str = "") -> float:
    scorer = find_scorer(metric)
    more = {"source": source} if reads_source(scorer) else {}
    if not is_own(metric):
        return scorer(output, references, **more)
    try:
        score = scorer(output, list(references), **more)
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise UserError(f"The metric {metric} failed on the output {output[:60]!r} ({cause}).\n{SIGNATURE}") from error
    if isinstance(score, bool) or not isinstance(score, Real) or not 0 <= float(score) <= 100:
        raise UserError(f"The metric {metric} gave {score!r} for the output {output[:60]!r}.\n{SIGNATURE}")
    return float(score)


def text_score(losses: Iterable[float], tokens: Sequence[int]) -> float:
    """100 / perplexity, from each window's mean loss and its number of predicted tokens."""
    return 100 * math.exp(-fmean(losses, weights=tokens))


def check_scale(metric: Metric, references: Sequence[str], source: str) -> None:
    """One task on a scale of 0 to 1 would drag OP down, and nothing would show why."""
    if is_own(metric) and score_answer(metric, references[0], references, source) == 1:
        raise UserError(f"The metric {metric} gives a right answer 1. Scores run from 0 to 100, so multiply it by 100.")
