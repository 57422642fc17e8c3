"""Small random models of several architectures, with the tiny model's tokenizer, and transformers' results."""

import random
import shutil
from functools import cache

import pytest
import torch
import transformers
from helpers import example, settings_of
from peft import AutoPeftModelForCausalLM

from cl_sweep.data import demo
from cl_sweep.model.build import build_learner
from cl_sweep.model.loading import load_tokenizer
from cl_sweep.model.tiny import tiny_folder

EOS = 256
ALL_LAYERS = "lora.targets=[q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj]"
# The shortest run in which a method has an earlier task, and a step after its first.
TWO_STEPS = ("stream.orders=[[mood,place]]", "train.limit=8", "train.epochs=1", "eval.limit=1", "memory.fraction=0.3")
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 257,
    "initializer_range": 0.2,
    "bos_token_id": EOS,
    "eos_token_id": EOS,
}
CONFIGS = {
    "qwen3": lambda: transformers.Qwen3Config(**SHAPE, head_dim=16),
    "llama": lambda: transformers.LlamaConfig(**SHAPE, tie_word_embeddings=True, attention_bias=True),
    "sliding": lambda: transformers.Qwen3Config(
        **SHAPE, head_dim=16, use_sliding_window=True, sliding_window=4, max_window_layers=0
    ),
    "mixed": lambda: transformers.Qwen3Config(
        **SHAPE, head_dim=16, use_sliding_window=True, sliding_window=4, max_window_layers=1
    ),
    "one block": lambda: transformers.LlamaConfig(**SHAPE | {"num_hidden_layers": 1}),
    "qwen2": lambda: transformers.Qwen2Config(**SHAPE),
    "mistral": lambda: transformers.MistralConfig(**SHAPE, sliding_window=100),
    "phi": lambda: transformers.PhiConfig(**SHAPE),
    "capped": lambda: transformers.Gemma2Config(**SHAPE, head_dim=16, final_logit_softcapping=2.0),
    "gpt2": lambda: transformers.GPT2Config(
        n_embd=32,
        n_layer=2,
        n_head=4,
        vocab_size=257,
        n_positions=512,
        initializer_range=0.2,
        bos_token_id=EOS,
        eos_token_id=EOS,
    ),
}


def save_model(architecture, folder):
    torch.manual_seed(0)
    if architecture == "t5":
        shape = {"d_model": 32, "d_kv": 12, "d_ff": 48, "num_layers": 2, "num_heads": 4, "vocab_size": 257}
        config = transformers.T5Config(
            **shape, eos_token_id=EOS, decoder_start_token_id=0, feed_forward_proj="gated-gelu"
        )
        model = transformers.T5ForConditionalGeneration(config)
    else:
        config = CONFIGS[architecture]()
        sees = hasattr(config, "vision_config")  # saved whole, as such models are published
        kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        model = kind.from_config(config)
    for name, weight in model.named_parameters():  # which start as 0 or 1, and would hide a fault
        if name.endswith(("bias", "norm.weight")):
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tiny_folder(settings_of().data.cache) / name, folder)
    return folder


@cache
def model_folder(architecture):
    """For tests that leave its files alone."""
    return save_model(architecture, settings_of().data.cache / "architectures" / architecture)


def learner_for(folder, *overrides, moved=True):
    """`moved` leaves the start, where B is zero and so A has no gradient."""
    learner = build_learner(settings_of(*overrides), load_tokenizer(folder), folder)
    if moved:
        learner.set_weights(0.05 * torch.randn(len(learner.weights), generator=torch.Generator().manual_seed(1)))
    return learner


def mixed_batch(size=7):
    """Two instructions and none, inputs from empty to longer than an attention piece, and answers of any length."""
    draw = random.Random(0)

    def tokens(count):
        return [draw.randrange(EOS) for _ in range(count)]

    instructions = [tokens(9), tokens(140), []]
    inputs = [5, 0, 150, 31, 2, 17, 8] * 2
    return [
        example(
            instructions[at % 3] + tokens(inputs[at] + (at > 6)),
            [*tokens(at % 5), EOS],
            len(instructions[at % 3]),
            str(at),
            max_new_tokens=3 + at,
        )
        for at in range(size)
    ]


def reference_logits(learner, item):
    """One example alone, through PEFT and transformers."""
    ids = torch.tensor([item.prompt + item.answer], device=learner.device)
    return learner.adapter.backbone(input_ids=ids).logits[0, len(item.prompt) - 1 : -1].float()


def reference_gradient(learner, batch):
    learner.adapter.zero_gradient()
    logits = torch.cat([reference_logits(learner, item) for item in batch])
    loss = torch.nn.functional.cross_entropy(
        logits, torch.tensor([t for item in batch for t in item.answer], device=learner.device)
    )
    loss.backward()
    return loss.item(), learner.adapter.take_gradient()


@torch.no_grad()
def reference_output(learner, item):
    tokens = []
    while len(tokens) < item.max_new_tokens:
        ids = torch.tensor([[*item.prompt, *tokens]], device=learner.device)
        if (token := learner.adapter.backbone(input_ids=ids).logits[0, -1].argmax().item()) == learner.stop_token:
            break
        tokens.append(token)
    return tokens


def gradient(learner, batch, seed=0):
    loss, vector = learner.gradient(batch, seed)
    return loss.item(), vector


def assert_same(ours, theirs, tolerance=1e-4):
    assert ours[0] == pytest.approx(theirs[0], abs=tolerance)
    assert theirs[1].abs().max() > 100 * tolerance or tolerance > 1e-3
    torch.testing.assert_close(ours[1].cpu(), theirs[1].cpu(), atol=tolerance, rtol=0)


def one_instruction(count=6, seed=0):
    draw = random.Random(seed)
    rows = [[draw.randrange(EOS) for _ in range(draw.randint(3, 30))] for _ in range(count)]
    return [example([*range(20), *row], [row[0], EOS], 20, str(at)) for at, row in enumerate(rows)]


def demo_prompts(task, predictions):
    """As recipe=smoke cuts them."""
    inputs = {row.id: row.input for row in demo._rows(task, "dev")}
    texts = [inputs[row["id"]] for row in predictions]
    return [f"{demo.INSTRUCTIONS[task]}\n{text[:12]}{text[-12:]}\nAnswer:" for text in texts]


def answer_tokens(task):
    return max(len(f" {label}") for label in demo.WORDS[task]) + 2


def outputs_in_plain_peft(adapter, task, predictions):
    """For the rows of a demo task under recipe=smoke, with nothing of cl_sweep's model code."""
    model = AutoPeftModelForCausalLM.from_pretrained(adapter).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_folder(settings_of().data.cache))
    outputs = []
    for text in demo_prompts(task, predictions):
        prompt = tokenizer(text, return_tensors="pt")
        output = model.generate(**prompt, max_new_tokens=answer_tokens(task), do_sample=False)
        outputs.append(tokenizer.decode(output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True).strip())
    return outputs
