"""Guesses at a greedy output. One teacher-forced pass shows how far a guess is right, which beats decoding it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

from cl_sweep.data.encoding import Example

# A gold answer up to this long is cheaper to try than to decode.
SHORT_ANSWER_TOKENS = 16
# An output is taken to be in a loop once its last so many tokens have come before.
REPEATED_TOKENS = 5
# A pass reads about this many tokens in the time that decoding takes for one.
READ_FOR_ONE_DECODED = 24


def followed(example: Example, predictions: list[int]) -> list[int]:
    """The greedy output as far as a pass over the example's answer shows it: up to the first other token."""
    agreed = next((at for at, token in enumerate(example.answer) if predictions[at] != token), len(predictions))
    return predictions[: min(agreed + 1, example.max_new_tokens)]


def looping_on(batch: Sequence[Example], outputs: Sequence[list[int]]) -> list[Example] | None:
    """The examples with their loops, up to the limit, as answers. None unless all loop and a pass would be quicker."""
    left = max(example.max_new_tokens - len(output) for example, output in zip(batch, outputs, strict=True))
    if sum(len(example.prompt) + example.max_new_tokens for example in batch) > READ_FOR_ONE_DECODED * left:
        return None
    drafts = []
    for example, output in zip(batch, outputs, strict=True):
        ending = output[-REPEATED_TOKENS:]
        period = next((at for at in range(1, len(output)) if output[-REPEATED_TOKENS - at : -at] == ending), None)
        if period is None:
            return None
        loop = islice(cycle(output[-period:]), example.max_new_tokens - len(output))
        drafts.append(replace(example, answer=(*output, *loop)))
    return drafts
