"""python -m benchmarks.operations: the kernel launches of a GPU's default path on Qwen3-0.6B's shape, on any machine.

The model is on the meta device, and every dispatched operation counts unless it only makes a view or allocates. There,
torch would break up the two operations that a GPU does in one kernel, so they are stood in for by one each way.
"""

import argparse
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, Qwen3Config

from cl_sweep.data.encoding import Example
from cl_sweep.model.adapter import Adapter
from cl_sweep.model.learner import Learner
from cl_sweep.sweep.compose import Composer
from cl_sweep.sweep.grid import expand

QWEN3_SHAPE: dict[str, Any] = {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
NO_KERNEL = ("empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "lift_fresh")


class Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        name = operation.overloadpacket.__name__
        if not operation.is_view and name not in NO_KERNEL:
            self.counts[name] += 1
        return operation(*arguments, **options or {})


class AsOnAGpu(TorchFunctionMode):
    def __init__(self, counting: Counting) -> None:
        super().__init__()
        self.counting = counting

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is torch.nn.functional.rms_norm:
            return _Fused.apply(self.counting, "rms_norm", arguments[0].contiguous())
        if function is torch.nn.functional.scaled_dot_product_attention:
            return _Fused.apply(self.counting, "attention", *arguments[:3])
        if function is Tensor.tolist and arguments[0].is_meta:  # which has no values to read back
            self.counting.counts["copy to the host"] += 1
            return [1] * len(arguments[0])
        return function(*arguments, **options or {})


class _Fused(torch.autograd.Function):
    """Both give a tensor like their first input, and attention's has its heads side by side in memory."""

    @staticmethod
    def forward(ctx: Any, counting: Counting, name: str, *inputs: Tensor) -> Tensor:
        ctx.counting, ctx.name, ctx.inputs = counting, name, inputs
        counting.counts[name] += 1
        return _output_like(name, inputs[0])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        ctx.counting.counts[f"{ctx.name} backward"] += 1
        return None, None, *(_output_like(ctx.name, tensor) for tensor in ctx.inputs)


def _output_like(name: str, tensor: Tensor) -> Tensor:
    if name == "attention":
        return tensor.new_empty(tensor.transpose(1, 2).shape).transpose(1, 2)
    return tensor.new_empty(tensor.shape)


class _Tokenizer:
    eos_token_id = 0


def count_operations(*overrides: str) -> tuple[Counter[str], Counter[str]]:
    """Of a whole training step, with its dropout, clip and optimiser, and of decoding one more token."""
    settings = expand(Composer(), ["compute.score_tokens=65536", *overrides], multirun=False).points[0].settings
    with torch.device("meta"):
        backbone = AutoModelForCausalLM.from_config(Qwen3Config(**QWEN3_SHAPE), dtype=torch.bfloat16)
    learner = Learner(Adapter(backbone, settings.lora, 0), _Tokenizer(), settings.train, settings.compute)
    optimizer = learner.new_optimizer()

    def batch(new_tokens: int) -> list[Example]:
        prompts = [(*range(1, 41), *[row + 1] * (100 + 20 * row)) for row in range(settings.train.batch_size)]
        return [Example("", prompt, 40, (1,) * 20, new_tokens, ("",), "exact_match") for prompt in prompts]

    def counted(work: Any) -> Counter[str]:
        with Counting() as counting, AsOnAGpu(counting):
            work()
        return counting.counts

    def step() -> None:
        learner.update(*learner.gradient(batch(1), dropout_seed=0), optimizer, settings.train.lr)

    counted(step)  # the first one also makes the optimiser's state
    shorter, longer = (counted(lambda n=n: learner.generate_tokens(batch(n))) for n in (1, 2))
    return counted(step), longer - shorter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as for a run, such as lora.layers=6")
    counts = count_operations(*parser.parse_args().overrides)
    for name, count in zip(("training step", "decoded token"), counts, strict=True):
        print(f"{name}: {count.total()}")
        print("  " + ", ".join(f"{operation} {times}" for operation, times in count.most_common()))


if __name__ == "__main__":
    main()
