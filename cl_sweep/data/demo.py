"""The demo's tasks, generated here: three questions about sentences of one kind.

The sentences give no hint of which question is asked, so a model that learns one question tends to answer it
whatever the instruction says. That is forgetting at its plainest.
"""

import hashlib
from functools import cache
from itertools import product

from cl_sweep.data.tasks import TextExample
from cl_sweep.seeds import shuffled

WORDS = {
    "mood": {
        "good": ["happy", "cheerful", "joyful", "delighted", "glad", "merry"],
        "bad": ["sad", "angry", "miserable", "gloomy", "furious", "unhappy"],
    },
    "animal": {
        "bird": ["crow", "sparrow", "owl", "parrot", "pigeon"],
        "fish": ["salmon", "trout", "shark", "cod", "tuna"],
        "mammal": ["dog", "horse", "cat", "cow", "rabbit"],
    },
    "place": {
        "Europe": ["France", "Germany", "Italy", "Spain", "Poland"],
        "Asia": ["China", "Japan", "Korea", "Vietnam", "Thailand"],
        "Africa": ["Kenya", "Nigeria", "Ghana", "Uganda", "Tanzania"],
    },
}
INSTRUCTIONS = {"mood": "How is the mood?", "animal": "What kind of animal is it?", "place": "Which continent is it?"}
SENTENCES = ("A {mood} {animal} lives in {place}.", "In {place}, I saw a {mood} {animal}.")
ROWS = {"train": slice(0, 1000), "dev": slice(1000, 1200), "test": slice(1200, 1400)}


def read(task: str, split: str) -> tuple[str, list[TextExample]]:
    return INSTRUCTIONS[task], list(_rows(task, split))


@cache
def checksum(task: str, split: str) -> str:
    rows = [(row.id, row.input, row.references) for row in _rows(task, split)]
    return hashlib.sha256(repr((INSTRUCTIONS[task], rows)).encode()).hexdigest()


@cache
def _rows(task: str, split: str) -> tuple[TextExample, ...]:
    label_of = {slot: {word: label for label in groups for word in groups[label]} for slot, groups in WORDS.items()}
    # No combination of words occurs in two splits.
    combinations = shuffled(product(*label_of.values()), "demo", task)[ROWS[split]]
    rows = []
    for number, words in enumerate(combinations):
        slots = dict(zip(WORDS, words, strict=True))
        sentence = SENTENCES[number % len(SENTENCES)].format(**slots)
        rows.append(TextExample(f"{task}-{split}-{number}", sentence, (label_of[task][slots[task]],)))
    return tuple(rows)
