"""From a task's text to the token ids that the model reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cl_sweep.data.chat import around_the_question, end_of_turn
from cl_sweep.data.tasks import TextExample, TextTask
from cl_sweep.data.templates import Frame, frame_of
from cl_sweep.errors import UserError
from cl_sweep.metrics import Metric, score_answer
from cl_sweep.seeds import derive_seed

SLACK_TOKENS = 2  # beyond the longest answer, so that an output that runs on is seen to
ROWS_AT_ONCE = 256
OWN_INSTRUCTION = "\ufdd0"  # marks its place in a template; Unicode keeps this code point out of texts


@dataclass(frozen=True)
class Example:
    """An example as the model reads it."""

    id: str
    prompt: tuple[int, ...]
    shared: int  # how many of the prompt's first tokens are the instruction
    answer: tuple[int, ...]  # ends in the stop token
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
    def source(self) -> str:
        return self.whole_prompt or self.input

    def short_input(self, characters: int) -> str:
        """Without its middle, since questions and candidate answers stand at either end."""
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
    heldout: tuple[Example, ...]
    instruction: str
    encode: Callable[[str, str], Example]  # a new input and its answer, in this task's template
    unknown_token: int | None = None  # what the tokenizer makes of a character that it does not know


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    shared: int
    tokens_cut: int


class Encoder:
    def __init__(
        self,
        tokenizer: Any,
        max_input_tokens: int,
        max_new_tokens: int,
        context: int | None,
        chat: bool = False,
        has_encoder: bool = False,
    ) -> None:
        if tokenizer.eos_token_id is None:
            raise UserError("The model's tokenizer has no eos token, so an answer could never end. Use another model.")
        self.tokenizer = tokenizer
        self.max_input_tokens = max_input_tokens
        self.max_new_tokens = max_new_tokens
        self.fits_answers = False
        self.context = context
        self.chat, self.has_encoder = chat, has_encoder
        # The ids around the prompt's text.
        self.opening, self.closing = around_the_question(tokenizer) if chat else self._specials()
        self.stop_token: int = end_of_turn(tokenizer) if chat else tokenizer.eos_token_id

    def encode_task(self, task: TextTask) -> EncodedTask:
        budget = self.max_new_tokens
        if task.labels:
            budget = max(map(len, self._answers(task.labels, self._frame(task)))) + SLACK_TOKENS
        train, scored, heldout = (self._encode(task, rows, budget) for rows in (task.train, task.scored, task.heldout))
        if self.fits_answers and not task.labels and task.metric != "choice":
            # The evaluated answers must have no say in how probes are decoded.
            train, scored, heldout = (self._with_room(rows, train) for rows in (train, scored, heldout))

        def encode(input: str, answer: str) -> Example:
            name = f"generated-{derive_seed(task.name, input, answer):x}"
            return self._encode(task, [TextExample(name, input, (answer,))], budget)[0]

        # Some tokenizers that know every byte give this role to a token that the chat template uses.
        unknown = self.tokenizer.unk_token_id
        unknown = None if unknown in (*self.opening, *self.closing) else unknown
        return EncodedTask(task.name, task.labels, train, scored, heldout, task.instruction, encode, unknown)

    def _with_room(self, rows: Sequence[Example], train: Sequence[Example]) -> tuple[Example, ...]:
        """One limit for all rows, or it would give each answer's length away."""
        longest = max((len(row.answer) - 1 for row in (*rows, *train)), default=0)
        if longest <= self.max_new_tokens:
            return tuple(rows)
        limit = longest + SLACK_TOKENS
        return tuple(
            replace(row, max_new_tokens=min(limit, self.context - len(row.prompt)) if self.context else limit)
            for row in rows
        )

    def outruns_limit(self, task: TextTask, answers: Sequence[str]) -> bool:
        return any(len(ids) > self.max_new_tokens for ids in self._answers(answers, self._frame(task)))

    def cuts_any(self, task: TextTask, examples: Sequence[TextExample]) -> bool:
        batches = (examples[at : at + ROWS_AT_ONCE] for at in range(0, len(examples), ROWS_AT_ONCE))
        return any(prompt.tokens_cut for batch in batches for prompt in self._prompts(task, batch))

    def encode_prompt(self, text: str, max_new_tokens: int) -> Example:
        """Any text, to be continued. It gets no instruction and no answer mark."""
        prompt = (*self.opening, *self._tokenize([text])["input_ids"][0], *self.closing)
        if not prompt:
            raise UserError("The model cannot continue an empty text. Give model.generate at least one word.")
        if self.context is not None and len(prompt) + max_new_tokens > self.context:
            raise UserError(
                f"A prompt of {len(prompt)} tokens and {max_new_tokens} new ones exceed the model's context of "
                f"{self.context}. Give model.generate a shorter prompt, or a lower max_new_tokens."
            )
        return Example("prompt", prompt, 0, (self.stop_token,), max_new_tokens, ("",), "exact_match")

    def _specials(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """A bos token, if the model expects one. An eos token after the prompt is for an encoder only."""
        marked, bare = self.tokenizer("a")["input_ids"], self._tokenize(["a"])["input_ids"][0]
        start = marked.index(bare[0])
        return tuple(marked[:start]), tuple(marked[start + len(bare) :] if self.has_encoder else ())

    def _frame(self, task: TextTask, own_instruction: str = "", has_input: bool = True) -> Frame:
        # A chat template has its own mark before the answer.
        template = "bare" if self.chat and task.template == "plain" else task.template
        frame = frame_of(template, task, own_instruction, has_input)
        return replace(frame, space="") if self.chat else frame

    def _encode(self, task: TextTask, examples: Sequence[TextExample], budget: int) -> tuple[Example, ...]:
        if not examples:
            return ()
        answers = self._answers([example.references[0] for example in examples], self._frame(task))
        encoded = []
        for example, prompt, answer in zip(examples, self._prompts(task, examples), answers, strict=True):
            item = Example(
                id=example.id,
                prompt=(*self.opening, *prompt.ids, *self.closing),
                shared=len(self.opening) + prompt.shared,
                answer=(*answer, self.stop_token),
                max_new_tokens=budget,
                references=example.references,
                metric=task.metric,
                tokens_cut=prompt.tokens_cut,
                task=task.name,
                input=f"{example.instruction}\n{example.input}" if example.instruction else example.input,
                whole_prompt="\n".join(filter(None, (task.instruction, example.input))) if task.is_whole_prompt else "",
            )
            self._check_fits(task, item, example.where or f"Example {example.id} of {task.name}")
            encoded.append(item)
        return tuple(encoded)

    def _prompts(self, task: TextTask, examples: Sequence[TextExample]) -> list[Prompt]:
        """A row's own instruction and its input share the limit. The template and the task's instruction stay whole."""
        texts, head_lengths, places = zip(*(self._fill(task, example) for example in examples), strict=True)
        # Whole prompts are tokenised, so an uncut one has the ids that anybody's tokenizer call gives it.
        batch = self._tokenize(list(texts))
        kept_before = {"left": 0, "middle": (self.max_input_tokens + 1) // 2, "right": self.max_input_tokens}[task.cut]
        prompts = []
        for ids, spans, head, own in zip(
            batch["input_ids"], batch["offset_mapping"], head_lengths, places, strict=True
        ):
            # A token that reaches outside the row's own text belongs to the template.
            inside = [at for start, end in own for at, (a, b) in enumerate(spans) if start <= a and b <= end]
            cut = set(inside[kept_before : kept_before + max(0, len(inside) - self.max_input_tokens)])
            shared = min([sum(a < head and b <= head for a, b in spans), *cut])
            prompts.append(Prompt([token for at, token in enumerate(ids) if at not in cut], shared, len(cut)))
        return prompts

    def _fill(self, task: TextTask, example: TextExample) -> tuple[str, int, list[tuple[int, int]]]:
        """The prompt's text, where its input starts, and the spans of the row's own text in it."""
        frame = self._frame(task, OWN_INSTRUCTION if example.instruction else "", bool(example.input))
        head, mark = (part.split(OWN_INSTRUCTION) for part in (frame.head, frame.mark))
        # The template's text and the row's own take turns.
        own_texts = [*[example.instruction] * (len(head) - 1), example.input, *[example.instruction] * (len(mark) - 1)]
        text, spans = head[0], []
        for own, template in zip(own_texts, [*head[1:], *mark], strict=True):
            spans.append((len(text), len(text) + len(own)))
            text += own + template
        return text, spans[len(head) - 1][0], spans

    def _check_fits(self, task: TextTask, item: Example, where: str) -> None:
        reply = max(len(item.answer), item.max_new_tokens)
        if self.context is None or len(item.prompt) + reply <= self.context:
            return
        [empty] = self._prompts(task, [TextExample("", "", ())])
        never_cut = len(self.opening) + len(empty.ids) + len(self.closing)
        way_out = "Shorten the answer" if reply == len(item.answer) else "Lower eval.max_new_tokens"
        if never_cut + reply < self.context:
            way_out += ", or lower data.max_input_tokens"
        elif never_cut > reply:
            way_out = (
                f"Shorten the task's instruction, which is never cut: with the template, it has {never_cut} tokens"
            )
        raise UserError(
            f"{where}: a prompt of {len(item.prompt)} tokens and an answer of {reply} exceed the model's "
            f"context of {self.context}. {way_out}."
        )

    def _answers(self, texts: Sequence[str], frame: Frame) -> list[list[int]]:
        if self.has_encoder or not frame.space:  # without a space, a token could span the mark and the answer
            return self._tokenize(list(texts))["input_ids"]
        # Tokenised after the mark, because some tokenizers treat a space at the very start differently.
        batch = self._tokenize([frame.mark + frame.space + text for text in texts])
        return [
            [token for token, (_, end) in zip(ids, spans, strict=True) if end > len(frame.mark)]
            for ids, spans in zip(batch["input_ids"], batch["offset_mapping"], strict=True)
        ]

    def _tokenize(self, texts: list[str]) -> Any:
        return self.tokenizer(
            texts, add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True, verbose=False
        )
