"""From a task's text to the token ids that the model reads: those that the tokenizer gives the whole text."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import fmean
from typing import Any, NamedTuple

from cl_sweep.data.chat import ChatTemplate
from cl_sweep.data.prompts import Prompt, in_chat, prompt_of
from cl_sweep.data.tasks import TextExample, TextTask
from cl_sweep.errors import Diverged, UserError
from cl_sweep.metrics.registry import PERPLEXITY, Metric, gives_a_right_answer_100, score_answer, text_score
from cl_sweep.seeds import derive_seed, shuffled

SLACK_TOKENS = 2  # beyond the longest answer, so that an output that runs on is seen to
ROWS_AT_ONCE = 256
ANY_WORD = "Yes"
NO_ANSWERS = "The method needs inputs and answers, but {} is raw text. Use another method."


@dataclass(frozen=True)
class Example:
    """An example as the model reads it."""

    id: str
    prompt: tuple[int, ...]
    shared: int  # how many of the prompt's first tokens are the instruction
    answer: tuple[int, ...]  # ends in the stop token; of raw text, it is all that a window predicts
    max_new_tokens: int
    references: tuple[str, ...]
    metric: Metric
    tokens_cut: int = 0
    task: str = ""
    input: str = ""  # as text, with any instruction of its own, before any cut
    whole_prompt: str = ""  # where a benchmark gives its metric this, and not the input

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.answer)

    @property
    def is_raw_text(self) -> bool:
        return self.metric == PERPLEXITY

    @property
    def given(self) -> tuple[int, ...]:
        """The tokens that tell one input from another."""
        return self.prompt + self.answer[:-1] if self.is_raw_text else self.prompt

    @property
    def source(self) -> str:
        return self.whole_prompt or self.input

    def short_input(self, characters: int) -> str:
        """Without its middle, since questions and candidate answers stand at either end."""
        if self.is_raw_text:
            raise UserError(NO_ANSWERS.format(self.task))
        excess = len(self.input) - characters
        head = (characters + 1) // 2
        return self.input[:head] + self.input[head + excess :] if excess > 0 else self.input

    def score(self, output: str) -> float:
        return score_answer(self.metric, output, self.references, self.source)


@dataclass(frozen=True)
class EncodedTask:
    name: str
    labels: tuple[str, ...]
    train: tuple[Example, ...]
    scored: tuple[Example, ...]
    holdout: tuple[Example, ...]
    instruction: str
    encode: Callable[[str, str], Example]  # a new input and its answer, in this task's template
    decode: Callable[[Sequence[int]], str]
    unknown_token: int | None = None  # what the tokenizer makes of a character that it does not know

    @cached_property
    def ceiling(self) -> float:
        """The score of a learner that writes each answer's very tokens, as a share of the most that it could be."""
        if any(row.is_raw_text for row in self.scored):
            return 100.0
        best = written = 0.0
        for row in self.scored:
            written += (score := row.score(self.decode(row.answer[:-1])))
            best += 100 if gives_a_right_answer_100(row.metric) else max(score, row.score(row.references[0]))
        return round(100 * written / best, 2) if best else 0.0

    def evaluate(self, outputs: dict[int, Any]) -> tuple[float, list[dict[str, Any]]]:
        """The score and the predictions, from each scored row's output or, for raw text, its mean loss."""
        pairs = [(item, outputs[row]) for row, item in enumerate(self.scored)]
        if not self.scored[0].is_raw_text:
            rows = [{"id": it.id, "output": x, "references": it.references, "score": it.score(x)} for it, x in pairs]
            return fmean(row["score"] for row in rows), rows
        if not all(loss < 700 for _, loss in pairs):  # whose exponential is still a float
            raise Diverged(f"The perplexity on {self.name} is not finite.")
        rows = [{"id": item.id, "loss": loss, "tokens": len(item.answer)} for item, loss in pairs]
        return text_score([row["loss"] for row in rows], [row["tokens"] for row in rows]), rows


class Token(NamedTuple):
    id: int
    start: int  # in the text
    end: int


def output_text(tokenizer: Any, ids: Sequence[int]) -> str:
    return tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()


class Encoder:
    def __init__(
        self,
        tokenizer: Any,
        max_input_tokens: int,
        max_new_tokens: int,
        context: int | None,
        chat: bool = False,
        has_encoder: bool = False,
        vocabulary: int | None = None,
    ) -> None:
        if tokenizer.eos_token_id is None:
            raise UserError("The model's tokenizer has no eos token, so an answer could never end. Use another model.")
        if not tokenizer.is_fast:
            raise UserError(f"{type(tokenizer).__name__} cannot say where in a text a token lies. Use another model.")
        self.tokenizer, self.chat = tokenizer, ChatTemplate(tokenizer) if chat else None
        self.max_input_tokens, self.max_new_tokens, self.fits_answers = max_input_tokens, max_new_tokens, False
        self.context, self.vocabulary, self.has_encoder = context, vocabulary, has_encoder
        self.specials = {id: token.content for id, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.stop_token: int = self.chat.stop_token if self.chat else tokenizer.eos_token_id
        # The ids around a prompt: any bos token, and an eos token for an encoder. A chat template writes its own.
        marked, bare = (tokenizer("a", add_special_tokens=adds)["input_ids"] for adds in (True, False))
        start = marked.index(bare[0])
        self.bos, eos = tuple(marked[:start]), tuple(marked[start + len(bare) :] if has_encoder else ())
        self.opening, self.closing = ((), ()) if chat else (self.bos, eos)

    def encode_task(self, task: TextTask) -> EncodedTask:
        budget = self.longest(task, task.labels) + SLACK_TOKENS if task.labels else self.max_new_tokens
        parts = task.train, task.scored, task.holdout
        if task.metric == PERPLEXITY:
            train, scored, holdout = map(tuple, map(partial(self._windows, task.name), parts, task.window_limits))
        else:
            train, scored, holdout = (self._checked(task, rows, budget) for rows in parts)
        if self.fits_answers and not task.labels and task.metric not in ("choice", PERPLEXITY):
            # The evaluated answers must have no say in how probes are decoded.
            train, scored, holdout = (self._with_room(rows, train) for rows in (train, scored, holdout))

        def encode(input: str, answer: str) -> Example:
            if task.metric == PERPLEXITY:
                raise UserError(NO_ANSWERS.format(task.name))
            name = f"generated-{derive_seed(task.name, input, answer):x}"
            return self._checked(task, [TextExample(name, input, (answer,))], budget)[0]

        # Some tokenizers that know every byte give this role to a token that the chat template uses.
        unknown, decode = self.tokenizer.unk_token_id, partial(output_text, self.tokenizer)
        unknown = None if unknown in self.encode_prompt("a", 0).prompt else unknown
        return EncodedTask(task.name, task.labels, train, scored, holdout, task.instruction, encode, decode, unknown)

    def encode_prompt(self, text: str, max_new_tokens: int) -> Example:
        """Any text, to be continued. It gets no instruction and no answer mark."""
        if self.chat:
            [(tokens, _)] = self._split([in_chat(self.chat, [("user", Prompt(text))])], [ANY_WORD])
        else:
            [tokens] = self._tokens([Prompt(text)], [""])
        prompt = (*self.opening, *(token.id for token in tokens), *self.closing)
        if not prompt:
            raise UserError("The model cannot continue an empty text. Give model.generate at least one word.")
        way_out = "Give model.generate a shorter prompt, or a lower max_new_tokens"
        self._check("A text to continue", prompt, (), max_new_tokens, way_out)
        return Example("prompt", prompt, 0, (self.stop_token,), max_new_tokens, ("",), "exact_match")

    def examples(self, task: TextTask, rows: Sequence[TextExample], budget: int) -> Iterator[Example]:
        """Without a check that the model can read them. `budget` is the limit on decoding."""
        for batch in (rows[at : at + ROWS_AT_ONCE] for at in range(0, len(rows), ROWS_AT_ONCE)):
            prompts = [prompt_of(task, row, self.chat) for row in batch]
            split = self._split(prompts, [row.references[0] for row in batch])
            for row, prompt, (tokens, answer) in zip(batch, prompts, split, strict=True):
                cut = self._places_to_cut(prompt, tokens, task.cut)
                shared = min([sum(start < prompt.shared >= end for _, start, end in tokens), *cut])
                yield Example(
                    id=row.id,
                    prompt=(*self.opening, *(it.id for at, it in enumerate(tokens) if at not in cut), *self.closing),
                    shared=len(self.opening) + shared,
                    answer=(*answer, self.stop_token),
                    max_new_tokens=budget,
                    references=row.references,
                    metric=task.metric,
                    tokens_cut=len(cut),
                    task=task.name,
                    input=f"{row.instruction}\n{row.input}" if row.instruction else row.input,
                    whole_prompt="\n".join(filter(None, (task.instruction, row.input))) if task.is_whole_prompt else "",
                )

    def longest(self, task: TextTask, answers: Sequence[str]) -> int:
        rows = [TextExample("", "", (answer,)) for answer in answers]
        return max(len(item.answer) - 1 for item in self.examples(task, rows, 0))

    def _windows(self, task: str, documents: Sequence[TextExample], limit: int | None) -> Iterator[Example]:
        """A window begins with any bos token and the last token of the one before, so each token is predicted once."""
        step, windows = self.max_input_tokens - len(self.bos) - 1, []
        if self.has_encoder or step < 1:
            needed = "a causal language model, and not T5" if self.has_encoder else "a higher data.max_input_tokens"
            raise UserError(f"{task} is raw text, whose perplexity needs {needed}.")
        for row in documents:
            ids = self._tokenize(row.input, reads_specials=False)["input_ids"]
            ids += [] if row.goes_on else [self.tokenizer.eos_token_id]
            windows += [(row, ids, at) for at in range(0 if self.bos else 1, len(ids), step)]
        for row, ids, at in (windows[it] for it in sorted(shuffled(range(len(windows)), "windows", task)[:limit])):
            prompt, answer = (*self.bos, *ids[max(0, at - 1) : at]), tuple(ids[at : at + step])
            self._check(row.where, prompt, answer, 0, "Lower data.max_input_tokens")
            text, decoded = output_text(self.tokenizer, prompt + answer), 1  # the least, among probes that are decoded
            yield Example(f"{row.id}@{at}", prompt, 0, answer, decoded, ("",), PERPLEXITY, task=task, input=text)

    def _with_room(self, rows: tuple[Example, ...], train: Sequence[Example]) -> tuple[Example, ...]:
        """One limit for all rows, or it would give each answer's length away."""
        longest = max((len(row.answer) - 1 for row in (*rows, *train)), default=0)
        if longest <= self.max_new_tokens:
            return rows
        limit, context = longest + SLACK_TOKENS, self.context or sys.maxsize
        return tuple(replace(row, max_new_tokens=min(limit, context - len(row.prompt))) for row in rows)

    def _checked(self, task: TextTask, rows: Sequence[TextExample], budget: int) -> tuple[Example, ...]:
        encoded = tuple(self.examples(task, rows, budget))
        way_out = "Lower data.max_input_tokens or eval.max_new_tokens, or shorten the answer or the task's instruction"
        for row, item in zip(rows, encoded, strict=True):
            self._check(row.where or f"Example {row.id} of {task.name}", item.prompt, item.answer, budget, way_out)
        return encoded

    def _check(self, where: str, prompt: Sequence[int], answer: Sequence[int], budget: int, way_out: str) -> None:
        reply, highest = max(len(answer), budget), max((*prompt, *answer))
        if self.context is not None and len(prompt) + reply > self.context:
            raise UserError(
                f"{where}: a prompt of {len(prompt)} tokens and an answer of {reply} exceed the model's context of "
                f"{self.context}.\n{way_out}."
            )
        if self.vocabulary and highest >= self.vocabulary:
            raise UserError(
                f"{where} has the token {self.tokenizer.convert_ids_to_tokens(highest)!r}, whose id {highest} lies "
                f"beyond the model's embedding of {self.vocabulary} rows.\n"
                "Use the model's own tokenizer, or save the model again after resize_token_embeddings."
            )

    def _places_to_cut(self, prompt: Prompt, tokens: Sequence[Token], where: str) -> set[int]:
        """A row's own texts share the limit. A token that reaches outside them belongs to the template, which stays."""
        limit = self.max_input_tokens
        if where == "prompt":  # as a tokenizer truncates, template and all
            return set(range(max(0, limit - len(self.opening) - len(self.closing)), len(tokens)))
        inside = [at for a, b in prompt.own for at, (_, start, end) in enumerate(tokens) if a <= start and end <= b]
        kept_before = {"left": 0, "middle": (limit + 1) // 2, "right": limit}[where]
        return set(inside[kept_before : kept_before + max(0, len(inside) - limit)])

    def _split(self, prompts: Sequence[Prompt], answers: Sequence[str]) -> list[tuple[list[Token], list[int]]]:
        """Each prompt's tokens, and the ids of its answer."""
        if self.has_encoder:
            alone = self._tokens([Prompt("")] * len(answers), answers)
            written = [[token.id for token in tokens] for tokens in alone]
            return list(zip(self._tokens(prompts, [""] * len(prompts)), written, strict=True))
        gap = self.chat.gap if self.chat else ""
        endings = [prompt.space + answer + gap for prompt, answer in zip(prompts, answers, strict=True)]
        split = []
        for prompt, ending, tokens in zip(prompts, endings, self._tokens(prompts, endings), strict=True):
            # How a run of white space is split can depend on what follows, so one word stands for all answers.
            usual = self._tokens([prompt], [prompt.space + ANY_WORD])[0] if prompt.text[-1:].isspace() else tokens
            before = [token for token in usual if token.start < len(prompt.text)]
            if before and before[-1].end > len(prompt.text):  # it holds some of both
                before = self._tokens([prompt], [""])[0]
            # Or else they are encoded apart, since the prompt's tokens must not give the answer's start away.
            is_whole = tokens[: len(before)] == before
            split.append((before, [it.id for it in tokens[len(before) :]] if is_whole else self._continuation(ending)))
        return split

    def _tokens(self, prompts: Sequence[Prompt], endings: Sequence[str]) -> list[list[Token]]:
        texts = [prompt.text + ending for prompt, ending in zip(prompts, endings, strict=True)]
        batch = self._tokenize(texts, reads_specials=bool(self.chat))
        rows = []
        for prompt, text, ids, spans in zip(prompts, texts, batch["input_ids"], batch["offset_mapping"], strict=True):
            tokens = []
            for id, (start, end) in zip(ids, spans, strict=True):
                is_typed = id in self.specials and text[start:end].strip() == self.specials[id]
                if is_typed and self.chat and not any(a < end and start < b for a, b in prompt.markup):
                    # The user's text stays text.
                    tokens += [Token(letters, start, end) for letters in self._continuation(text[start:end])]
                else:
                    tokens.append(Token(id, start, end))
            rows.append(tokens)
        return rows

    def _continuation(self, text: str) -> list[int]:
        """After a line break, since SentencePiece gives a space to whatever it encodes alone."""
        encoded = self._tokenize("\n" + text, reads_specials=False)
        return [id for id, (_, end) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True) if end > 1]

    def _tokenize(self, text: str | list[str], reads_specials: bool) -> Any:
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        return self.tokenizer(text, split_special_tokens=not reads_specials, **options)
