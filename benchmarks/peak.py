"""The machine's matmul peak, and the arithmetic that the fast path cannot avoid."""

import timeit
from collections.abc import Sequence

import torch

from benchmarks.sample import Sample
from cl_sweep.model.device import choose_device, choose_precision
from cl_sweep.model.fast.kernels import has_onednn, onednn_linear
from cl_sweep.model.loading import DTYPES, load_config
from cl_sweep.store.planned import PlannedRun


def matmul_peak(run: PlannedRun) -> float:
    """The best of twenty large products, by whichever library is quicker."""
    device = choose_device(run.settings.compute.device)
    dtype = DTYPES[choose_precision(run.settings.model.precision, device)]
    size = 8192 if device.type == "cuda" else 2048
    matrix = torch.full((size, size), 1 / size, device=device, dtype=dtype)
    peak = 2 * size**3 / min(timeit.repeat(lambda: (matrix @ matrix)[0, 0].item(), number=1, repeat=20))
    if device.type == "cpu" and dtype == torch.float32 and has_onednn():
        matrix = torch.randn(size, size)
        peak = max(peak, 2 * size**3 / min(timeit.repeat(lambda: onednn_linear(matrix, matrix), number=1, repeat=20)))
    return peak


def packed_flops(run: PlannedRun, samples: Sequence[Sample], backward: bool) -> float:
    """Linear layers only, with each instruction once for 8 examples and the head at the gold answer's positions."""
    assert run.model_folder is not None
    config = load_config(run.model_folder)
    examples = [example for sample in samples for example in sample.shuffled]
    answers = sum(len(example.answer) for example in examples)
    if config.is_encoder_decoder:
        # A prompt's token meets the encoder and the decoder's keys and values, and an answer's the rest.
        width = 6 * config.num_heads * config.d_kv + (2 + config.is_gated_act) * config.d_ff
        body, tokens = config.num_layers * config.d_model * width, sum(example.length for example in examples)
    else:
        attention = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
        body = config.num_hidden_layers * config.hidden_size * (attention + 3 * config.intermediate_size)
        shared = sum(example.shared for example in examples) * (1 - 1 / run.settings.train.batch_size)
        tokens = sum(example.length - 1 for example in examples) - round(shared)
    return 2 * (1 + backward) * (body * tokens + config.hidden_size * config.vocab_size * answers)
