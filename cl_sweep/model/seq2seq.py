"""The plain path for T5: the encoder reads the prompt, and the decoder writes the answer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cl_sweep.data.encoding import Example
from cl_sweep.model.engine import Layout
from cl_sweep.model.plain import PlainEngine


class Seq2SeqEngine(PlainEngine):
    name = "encoder-decoder"
    hidden_states = "decoder_hidden_states"

    def layout(self, batch: Sequence[Example]) -> Layout:
        start = self.model.config.decoder_start_token_id
        answers = self._padded([(start, *example.answer[:-1]) for example in batch])
        return replace(answers, source=self._padded([example.prompt for example in batch]))

    def _inputs(self, layout: Layout) -> dict[str, Any]:
        assert layout.source is not None
        # The answers' padding follows them, so causality hides it.
        return super()._inputs(layout.source) | {"decoder_input_ids": super()._inputs(layout)["input_ids"]}

    def _prompts(self, batch: Sequence[Example]) -> tuple[dict[str, Any], int]:
        inputs = super()._inputs(self._padded([example.prompt for example in batch]))
        starts = self._tensor([[self.model.config.decoder_start_token_id]] * len(batch))
        return inputs | {"decoder_input_ids": starts}, 1
