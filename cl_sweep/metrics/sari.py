"""SARI (Xu et al. 2016) as Hugging Face's `evaluate` computes it: how well n-grams are kept, deleted and added.

That package fetches its metrics from the hub as it runs, which a job without a network cannot do.
"""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

Grams = Counter[tuple[str, ...]]


def sari(output: str, references: Sequence[str], source: str) -> float:
    from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a

    tokenize = Tokenizer13a()
    source_words, output_words, *reference_words = (
        tokenize(text.lower()).split(" ") for text in (source, output, *references)
    )
    values = []
    for n in range(1, 5):
        # The references are pooled, so the other two count once for each of them.
        given, written = (_grams([words] * len(references), n) for words in (source_words, output_words))
        wanted = _grams(reference_words, n)
        values += [_keeping(given, written, wanted), _deleting(given, written, wanted), _adding(given, written, wanted)]
    return 100 * fmean(values)


def _grams(texts: Sequence[list[str]], n: int) -> Grams:
    return Counter(tuple(words[at : at + n]) for words in texts for at in range(len(words) - n + 1))


def _keeping(given: Grams, written: Grams, wanted: Grams) -> float:
    kept = given & written
    rightly = kept & wanted
    return _f1(_mean_share(rightly, kept), _ratio(rightly.total(), (given & wanted).total()))


def _deleting(given: Grams, written: Grams, wanted: Grams) -> float:
    deleted = given - written
    return _mean_share(deleted - wanted, deleted)


def _adding(given: Grams, written: Grams, wanted: Grams) -> float:
    added, due = written.keys() - given.keys(), wanted.keys() - given.keys()
    return _f1(_ratio(len(added & due), len(added)), _ratio(len(added & due), len(due)))


def _mean_share(part: Grams, whole: Grams) -> float:
    return _ratio(sum(part[gram] / count for gram, count in whole.items()), len(whole))


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 1.0


def _f1(precision: float, recall: float) -> float:
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0
