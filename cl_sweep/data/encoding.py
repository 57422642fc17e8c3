"""The one template for training, probing and scoring, and its token ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cl_sweep.data.tasks import Example, Task
from cl_sweep.errors import UserError
from cl_sweep.metrics import Metric, score_answer

ANSWER_MARK = "\nAnswer:"
LABEL_SLACK_TOKENS = 2


@dataclass(frozen=True)
class Encoded:
    id: str
    prompt: tuple[int, ...]
    shared: int  # how many of the prompt's first tokens are the task's instruction
    answer: tuple[int, ...]  # ends in the stop token
    max_new_tokens: int
    references: tuple[str, ...]
    metric: Metric
    was_cut: bool

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.answer)

    def score(self, output: str) -> float:
        return score_answer(self.metric, output, self.references)


@dataclass(frozen=True)
class EncodedTask:
    name: str
    labels: tuple[str, ...]
    train: tuple[Encoded, ...]
    scored: tuple[Encoded, ...]
    heldout: tuple[Encoded, ...]


class Encoder:
    def __init__(self, tokenizer: Any, max_input_tokens: int, max_new_tokens: int, context: int | None) -> None:
        if tokenizer.eos_token_id is None:
            raise UserError("The model's tokenizer has no eos token, so an answer could never end. Use another model.")
        self.tokenizer = tokenizer
        self.max_input_tokens = max_input_tokens
        self.max_new_tokens = max_new_tokens
        self.context = context
        # Some models expect a bos token. One that the tokenizer appends would end the prompt, so only leading ones count.
        marked, bare = tokenizer("a")["input_ids"], self._tokenize(["a"])["input_ids"][0]
        self.opening = tuple(marked[: marked.index(bare[0])])

    def encode_task(self, task: Task) -> EncodedTask:
        budget = self.max_new_tokens
        if task.labels:
            longest = max(map(len, self._answers(task.labels)))
            if longest > budget:
                raise UserError(
                    f"eval.max_new_tokens={budget} is too few for {task.name}, whose longest label has {longest} "
                    "tokens and could never be scored as right. Raise it."
                )
            budget = min(budget, longest + LABEL_SLACK_TOKENS)
        train, scored, heldout = (self._encode(task, rows, budget) for rows in (task.train, task.scored, task.heldout))
        return EncodedTask(task.name, task.labels, train, scored, heldout)

    def _encode(self, task: Task, examples: Sequence[Example], budget: int) -> tuple[Encoded, ...]:
        if not examples:
            return ()
        head = f"{task.instruction}\n"
        # Whole prompts are tokenised, so an uncut one has the ids that anybody's tokenizer call gives it.
        prompts = self._tokenize([head + example.input + ANSWER_MARK for example in examples])
        answers = self._answers([example.references[0] for example in examples])
        encoded = []
        for example, ids, spans, answer in zip(
            examples, prompts["input_ids"], prompts["offset_mapping"], answers, strict=True
        ):
            # A token that reaches outside the input belongs to the template and is never cut.
            inside = [at for at, (a, b) in enumerate(spans) if a >= len(head) and b <= len(head) + len(example.input)]
            excess = len(inside) - self.max_input_tokens
            if excess > 0:
                # Questions and candidate answers stand at either end of an input, so its middle goes.
                middle = inside[(self.max_input_tokens + 1) // 2]
                ids = ids[:middle] + ids[middle + excess :]
            item = Encoded(
                id=example.id,
                prompt=(*self.opening, *ids),
                shared=len(self.opening) + sum(end <= len(head) for _, end in spans),
                answer=(*answer, self.tokenizer.eos_token_id),
                max_new_tokens=budget,
                references=example.references,
                metric=task.metric,
                was_cut=excess > 0,
            )
            self._check_fits(task, item)
            encoded.append(item)
        return tuple(encoded)

    def _check_fits(self, task: Task, item: Encoded) -> None:
        needed = len(item.prompt) + max(len(item.answer), item.max_new_tokens)
        if self.context is not None and needed > self.context:
            raise UserError(
                f"Example {item.id} of {task.name} needs {needed} tokens, but the model's context is {self.context}. "
                "Lower data.max_input_tokens or eval.max_new_tokens."
            )

    def _answers(self, texts: Sequence[str]) -> list[list[int]]:
        # Tokenised after the mark, because some tokenizers treat a space at the very start differently.
        batch = self._tokenize([f"{ANSWER_MARK} {text}" for text in texts])
        return [
            [token for token, (_, end) in zip(ids, spans, strict=True) if end > len(ANSWER_MARK)]
            for ids, spans in zip(batch["input_ids"], batch["offset_mapping"], strict=True)
        ]

    def _tokenize(self, texts: list[str]) -> Any:
        return self.tokenizer(
            texts, add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True, verbose=False
        )
