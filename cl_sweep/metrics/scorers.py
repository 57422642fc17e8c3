"""The built-in metrics. Each scores an output from 0 to 100; with several references, the best one counts."""

import re
import string
import sys
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from functools import cache
from statistics import fmean
from typing import Any

from cl_sweep.metrics.final_answer import Result, final_answer

# A small letter has to stand alone or before a mark, or "a cat" would be option A.
OPTION = re.compile(r"[\s(\[*]*(?:([A-Z])(?![A-Za-z0-9]|['\u2019-][A-Za-z])|([a-z])(?=[)\]:*]|\.?[ \t]*(?:\n|$)|\. ))")
# Py150 masks the literals of its code.
BARE_LITERALS = {"<NUM_LIT>": "0", "<STR_LIT>": "", "<CHAR_LIT>": ""}
LITERAL_WITH_VALUE = re.compile(r"<(?:STR|NUM|CHAR)_LIT:(.*?)>", re.DOTALL)

Grams = Counter[tuple[str, ...]]


def exact_match(output: str, references: Sequence[str]) -> float:
    return 100.0 * (folded(output) in map(folded, references))


def exact_match_no_punctuation(output: str, references: Sequence[str]) -> float:
    """As Natural Instructions, O-LoRA and SAPT match."""
    return 100.0 * (without_punctuation(output) in map(without_punctuation, references))


def identical(output: str, references: Sequence[str]) -> float:
    return 100.0 * (output in references)


def choice(output: str, references: Sequence[str]) -> float:
    return _same_part(option_letter, str.__eq__, output, references)


def final_number(output: str, references: Sequence[str]) -> float:
    return _same_part(final_answer, Result.agrees_with, output, references)


def rouge_l(output: str, references: Sequence[str]) -> float:
    """As the published benchmarks score: `rouge_score` keeps a-z and 0-9 only."""
    return _best_rouge(_rouge_scorer(any_script=False), output, references)


def rouge_l_unicode(output: str, references: Sequence[str]) -> float:
    # An answer of nothing but symbols has no words to compare.
    return exact_match(output, references) or _best_rouge(_rouge_scorer(any_script=True), output, references)


def rouge_l_trace(output: str, references: Sequence[str]) -> float:
    """As TRACE scores, with the package `rouge`: distinct words, case and all, with the reference as the hypothesis."""
    from rouge import Rouge

    def against(reference: str) -> float:
        if not (output.strip(".") and reference.strip(".")):  # the package fails on a text with no sentence
            return 0.0
        # It recurses once for each word of two sentences.
        sys.setrecursionlimit(max(sys.getrecursionlimit(), len(output.split()) + len(reference.split()) + 1000))
        return 100.0 * Rouge(metrics=["rouge-l"]).get_scores(reference, output)[0]["rouge-l"]["f"]

    return max(map(against, references))


def token_f1(output: str, references: Sequence[str]) -> float:
    """SQuAD's F1, on words in lower case without punctuation and articles."""

    def words(text: str) -> Counter[str]:
        return Counter(re.sub(r"\b(a|an|the)\b", " ", without_punctuation(text)).split())

    def f1(given: Counter[str], wanted: Counter[str]) -> float:
        if not (given and wanted):
            return 100.0 * (given == wanted)
        return 200.0 * (given & wanted).total() / (given.total() + wanted.total())

    return max(f1(words(output), words(reference)) for reference in references)


def edit_similarity(output: str, references: Sequence[str]) -> float:
    """CodeXGLUE's and TRACE's measure: fuzzywuzzy's ratio, which is difflib's in whole points."""

    def unmasked(code: str) -> str:
        for mask, value in BARE_LITERALS.items():
            code = code.replace(mask, value)
        return LITERAL_WITH_VALUE.sub(r"\1", code)

    def ratio(given: str, wanted: str) -> float:
        # From 200 characters on, difflib skips frequent ones, so equal texts need not reach 100.
        return 100.0 if given == wanted else float(round(100 * SequenceMatcher(None, given, wanted).ratio()))

    return max(ratio(unmasked(output), unmasked(reference)) for reference in references) if output else 0.0


def sari(output: str, references: Sequence[str], source: str) -> float:
    """Xu et al. 2016, as Hugging Face's `evaluate` computes it. That package needs a network as it runs."""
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
        kept, deleted = given & written, given - written
        added, due = written.keys() - given.keys(), wanted.keys() - given.keys()
        keeping = _f1(_mean_share(kept & wanted, kept), _ratio((kept & wanted).total(), (given & wanted).total()))
        adding = _f1(_ratio(len(added & due), len(added)), _ratio(len(added & due), len(due)))
        values += [keeping, _mean_share(deleted - wanted, deleted), adding]
    return 100 * fmean(values)


RIGHT_OR_WRONG = exact_match, exact_match_no_punctuation, identical, choice, final_number
PARTIAL_CREDIT = rouge_l, rouge_l_unicode, rouge_l_trace, token_f1, edit_similarity, sari
SCORERS: dict[str, Callable[..., float]] = {scorer.__name__: scorer for scorer in (*RIGHT_OR_WRONG, *PARTIAL_CREDIT)}


def folded(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip().casefold())


def without_punctuation(text: str) -> str:
    return " ".join(text.lower().translate(str.maketrans("", "", string.punctuation)).split())


def option_letter(text: str) -> str | None:
    match = OPTION.match(text)
    return (match[1] or match[2]).upper() if match else None


def _same_part(
    part_of: Callable[[str], Any], agree: Callable[..., bool], output: str, references: Sequence[str]
) -> float:
    """A reference that has no such part, as "Wednesday" among sums, has to be matched whole."""
    given, wanted = part_of(output), map(part_of, references)
    return max(
        exact_match(output, [reference]) if part is None else 100.0 * (given is not None and agree(given, part))
        for reference, part in zip(references, wanted, strict=True)
    )


def _best_rouge(scorer: Any, output: str, references: Sequence[str]) -> float:
    return 100.0 * max(scorer.score(reference, output)["rougeL"].fmeasure for reference in references)


class _AnyScriptTokenizer:
    """Words in any script; one character at a time where a script has no spaces. English is stemmed as usual."""

    UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"

    def __init__(self, english: Any) -> None:
        import regex

        self.english = english
        self.word = regex.compile(rf"[{self.UNSPACED}]|(?:(?![{self.UNSPACED}])[\p{{L}}\p{{N}}\p{{M}}])+")

    def tokenize(self, text: str) -> list[str]:
        words = self.word.findall(unicodedata.normalize("NFKC", text).casefold())
        return [token for word in words for token in (self.english.tokenize(word) if word.isascii() else [word])]


@cache
def _rouge_scorer(any_script: bool) -> Any:
    # Imported late because NLTK is slow to load. Naming the tokenizer stops absl from taking over logging.
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer

    english = DefaultTokenizer(use_stemmer=True)
    return RougeScorer(["rougeL"], tokenizer=_AnyScriptTokenizer(english) if any_script else english)


def _grams(texts: Sequence[list[str]], n: int) -> Grams:
    return Counter(tuple(words[at : at + n]) for words in texts for at in range(len(words) - n + 1))


def _mean_share(part: Grams, whole: Grams) -> float:
    return _ratio(sum(part[gram] / count for gram, count in whole.items()), len(whole))


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 1.0


def _f1(precision: float, recall: float) -> float:
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0
