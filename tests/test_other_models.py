"""The model that runs is the one in its folder, and the adapter is where its user thinks."""

import json
import re
import shutil

import peft
import pytest
import torch
import transformers
from helpers import plan, refusal, settings_of, write
from models import (
    CONFIGS,
    EOS,
    SHAPE,
    TWO_STEPS,
    gradient,
    learner_for,
    mixed_batch,
    model_folder,
    save_model,
)
from safetensors.torch import load_file, save_file

import cl_sweep
from cl_sweep.data.encoding import Encoder
from cl_sweep.errors import UserError
from cl_sweep.model.loading import load_outline, load_tokenizer
from cl_sweep.model.targets import block_layers, fit_targets
from cl_sweep.model.tiny import tiny_folder

ALL_LINEAR = "lora.targets=all-linear"
QWEN3_5 = SHAPE | {"num_hidden_layers": 4, "head_dim": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
TWO_KINDS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
GEMMA3 = SHAPE | {"head_dim": 16, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = SHAPE | {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
OTHERS = {
    "hybrid": lambda: transformers.Qwen3_5TextConfig(**QWEN3_5),
    "qwen3.5": lambda: transformers.Qwen3_5TextConfig(**QWEN3_5 | TWO_KINDS),
    "qwen3.5 with vision": lambda: transformers.Qwen3_5Config(
        text_config=QWEN3_5 | TWO_KINDS | {"tie_word_embeddings": True},
        vision_config={"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32},
        tie_word_embeddings=True,
    ),
    "gemma3": lambda: transformers.Gemma3TextConfig(**GEMMA3),
    "multimodal": lambda: transformers.Gemma3Config(
        text_config=GEMMA3,
        vision_config={"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
        | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    ),
    "olmo2": lambda: transformers.Olmo2Config(**SHAPE),
    "phi3": lambda: transformers.Phi3Config(**SHAPE, pad_token_id=EOS),
    "qwen3 experts": lambda: transformers.Qwen3MoeConfig(**EXPERTS, num_experts=4),
    # Three blocks, as PEFT shortens a list of twenty names or more.
    "shared experts": lambda: transformers.Glm4MoeConfig(**EXPERTS | {"num_hidden_layers": 3}, n_routed_experts=4),
    "linear router": lambda: transformers.PhimoeConfig(**SHAPE, num_local_experts=4),
    "convolutions": lambda: transformers.Lfm2Config(**SHAPE, layer_types=["conv", "full_attention"]),
    "mamba": lambda: transformers.MambaConfig(**SHAPE),
    "experts": lambda: transformers.MixtralConfig(**SHAPE),
    "both ways": lambda: transformers.Gemma3TextConfig(**SHAPE, head_dim=16, use_bidirectional_attention=True),
    "not causal": lambda: transformers.LlamaConfig(**SHAPE, is_causal=False),
    "idle layers": lambda: transformers.GPT2Config(**CONFIGS["gpt2"]().to_diff_dict() | {"add_cross_attention": True}),
}


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr("models.CONFIGS", CONFIGS | OTHERS)
    return lambda architecture: save_model(architecture, tmp_path / architecture)


def edit_weights(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    write(folder / "config.json", json.dumps({key: value for key, value in config.items() if value is not None}))


def lora_layers(model):
    return [name for name, module in model.named_modules() if isinstance(module, peft.tuners.lora.LoraLayer)]


def adapted(learner):
    return [name.partition("layers.")[2] for name in learner.adapter.layer_names]


@pytest.mark.parametrize(
    ("architecture", "layers", "is_new"),
    [
        ("hybrid", [*(f"{at}.linear_attn.in_proj_qkv" for at in range(3)), "3.self_attn.q_proj"], True),
        ("convolutions", ["0.conv.in_proj", "1.self_attn.q_proj"], True),
        ("mamba", ["0.mixer.in_proj", "1.mixer.in_proj"], False),
        ("multimodal", ["0.self_attn.q_proj", "1.self_attn.q_proj"], True),
        ("experts", ["0.self_attn.q_proj", "1.self_attn.q_proj"], False),
    ],
)
def test_the_default_adapter_reaches_every_block_and_nothing_else(saved, tmp_path, architecture, layers, is_new):
    folder = saved(architecture)
    learner = learner_for(folder)
    assert [name for name in adapted(learner) if not name.endswith("v_proj")] == layers
    assert ("fitted_targets" in plan(f"model.path={folder}")[0].identity["model"]) == is_new

    learner.adapter.save(tmp_path / "adapter", None, str(folder), None)
    loaded, tokens = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), torch.arange(9)[None]
    assert sum(name.endswith("lora_A") for name, _ in loaded.named_modules()) == len(adapted(learner))
    torch.testing.assert_close(loaded(input_ids=tokens).logits, learner.adapter.model(input_ids=tokens).logits)


@pytest.mark.parametrize(
    "architecture",
    [
        *("qwen3.5", "qwen3.5 with vision", "gemma3", "multimodal", "olmo2", "phi", "phi3"),
        *("qwen3 experts", "shared experts", "llama", "gpt2", "t5"),
    ],
)
def test_a_model_runs_and_equals_plain_peft_on_each_example_alone(saved, study, architecture):
    folder, batch = saved(architecture), mixed_batch(4)
    run = study.run(f"model.path={folder}", ALL_LINEAR, "method=none", *TWO_STEPS, "train.lr=0.02")
    ours = cl_sweep.load_model(run.path, device="cpu")._learner
    kind = peft.AutoPeftModelForSeq2SeqLM if architecture == "t5" else peft.AutoPeftModelForCausalLM
    theirs = kind.from_pretrained(run.path / "adapter").requires_grad_(False)
    assert (ours.why_plain is None) == (architecture in ("llama", "t5"))
    assert lora_layers(theirs.get_base_model()) == ours.adapter.layer_names
    assert all(weight.any() for name, weight in theirs.named_parameters() if "lora_B" in name)

    losses, outputs = [], []
    for item in batch:
        prompt, answer = torch.tensor([item.prompt]), torch.tensor([item.answer])
        tokens, labels = torch.cat([prompt, answer], 1), torch.cat([torch.full_like(prompt, -100), answer], 1)
        tokens, labels, start = (prompt, answer, 1) if architecture == "t5" else (tokens, labels, len(item.prompt))
        losses += [theirs(input_ids=tokens, labels=labels).loss.item()] * len(item.answer)
        limits = {"max_new_tokens": item.max_new_tokens, "eos_token_id": EOS, "pad_token_id": EOS}
        output = theirs.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **limits)
        outputs.append([token for token in output[0, start:].tolist() if token != EOS])
    assert gradient(ours, batch, seed=None)[0] == pytest.approx(sum(losses) / len(losses), abs=1e-4)
    assert ours.generate_tokens(batch) == outputs and any(outputs)


@pytest.mark.parametrize(
    ("architecture", "layers"), [("qwen3.5", None), ("shared experts", None), ("multimodal", 1), ("gpt2", 1), ("t5", 1)]
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_all_linear_is_pefts_choice_without_vision_towers_and_fused_experts(saved, architecture, layers):
    folder = saved(architecture)
    model = peft.inject_adapter_in_model(peft.LoraConfig(target_modules="all-linear"), load_outline(folder))
    names = [name for name in lora_layers(model) if not re.search(r"vision_tower|mlp\.(experts|gate)\b", name)]
    expected = [name for name in names if not layers or re.search(r"\.(\d)\.", name)[1] == "1"]
    assert learner_for(folder, ALL_LINEAR, f"lora.layers={layers or 'null'}").adapter.layer_names == expected
    assert block_layers(load_outline(folder)) == names


@pytest.mark.parametrize(
    ("architecture", "setting", "layers"),
    [
        ("shared experts", "lora.targets=[up_proj]", ["2.mlp.shared_experts.up_proj"]),
        ("shared experts", "lora.targets=[down_proj]", ["2.mlp.shared_experts.down_proj"]),
        ("linear router", ALL_LINEAR, [f"1.self_attn.{name}_proj" for name in "qkvo"]),
    ],
)
def test_routed_experts_and_their_router_get_no_adapter(saved, architecture, setting, layers):
    assert adapted(learner_for(saved(architecture), setting, "lora.layers=1")) == layers


def test_blocks_that_only_read_images_get_no_adapter():
    config = transformers.MllamaConfig(text_config={"num_hidden_layers": 3, "cross_attention_layers": [1]})
    with torch.device("meta"):
        targets = fit_targets(transformers.AutoModelForCausalLM.from_config(config), settings_of().lora)
    assert targets == tuple(f"model.layers.{at}.self_attn.{name}_proj" for at in (0, 2) for name in "qv")


def test_a_multimodal_model_runs_on_its_last_blocks_and_loads_again(saved, study):
    run = study.run(f"model.path={saved('multimodal')}", "lora.layers=1", "method=none", *TWO_STEPS)
    assert [name.split(".", 1)[1] for name in run.result["provenance"]["lora_targets"]] == [
        f"language_model.layers.1.self_attn.{name}_proj" for name in "qv"
    ]
    assert len(cl_sweep.load_model(run.path).generate(["a"], 2)) == 1


def test_typed_targets_may_miss_blocks_only_by_choice(saved):
    folder = saved("hybrid")
    with pytest.raises(UserError, match=r"(?s)misses 3 of the model's 4 blocks.*in_proj_qkv.*self_attn\.k_proj"):
        learner_for(folder, "lora.targets=[k_proj]")
    for chosen in (["lora.targets=[self_attn.k_proj]"], ["lora.targets=[k_proj]", "lora.layers=1"]):
        assert adapted(learner_for(folder, *chosen)) == ["3.self_attn.k_proj"]


@pytest.mark.parametrize(
    ("architecture", "setting", "words"),
    [
        ("multimodal", "lora.targets=[q_proj,fc1]", "language model has no layer 'fc1'"),
        ("idle layers", "lora.targets=[attn.c_attn,q_attn]", "crossattention.q_attn would get no gradient"),
        ("llama", "lora.targets=[all-linear,q_proj]", "mixes all-linear with other names"),
        ("mamba", ALL_LINEAR, "'out_proj' is incompatible with Mamba"),
        ("both ways", "seed=1", "sees the tokens after"),
        ("not causal", "seed=1", "sees the tokens after"),
    ],
)
def test_what_could_not_learn_is_refused(saved, architecture, setting, words):
    with pytest.raises(UserError, match=words):
        learner_for(saved(architecture), setting)


def test_an_adapter_beside_the_weights_is_refused(saved, study, capsys):
    folder = saved("llama")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["up_proj"])).save_pretrained(folder)
    assert "also holds an adapter" in refusal(capsys, study.arguments(f"model.path={folder}"))


@pytest.mark.parametrize(
    ("changes", "words"), [({"num_hidden_layers": 1}, r"layers\.1\."), ({"attention_bias": False}, r"proj\.bias")]
)
def test_a_config_that_drops_weights_of_the_blocks_is_refused(saved, changes, words):
    edit_config(folder := saved("llama"), **changes)
    with pytest.raises(UserError, match=f"would lose .*{words}"):
        learner_for(folder)


def test_other_unused_weights_are_named_in_the_result(saved, study):
    extra = {"v_head.weight": torch.ones(2), "transformer.h.0.attn.masked_bias": torch.ones(1)}
    edit_weights(folder := saved("gpt2"), lambda weights: weights | extra)
    assert study.run(f"model.path={folder}", "method=none", *TWO_STEPS).result["warnings"] == [
        "The model does not use 1 weight in its files, such as v_head.weight."
    ]


def test_a_nan_in_the_backbone_is_named(saved):
    def damage(weights):
        weights["model.embed_tokens.weight"][200, 3] = torch.nan  # of a token that few texts have
        return weights

    edit_weights(folder := saved("qwen3"), damage)
    with pytest.raises(UserError, match=r"NaN or infinity in model\.embed_tokens"):
        learner_for(folder)


def test_a_token_beyond_the_embedding_is_refused_only_if_it_is_used(study, tmp_path, capsys):
    folder = shutil.copytree(tiny_folder(settings_of().data.cache), tmp_path / "model")
    tokenizer = load_tokenizer(folder)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(folder)
    study.run(f"model.path={folder}", "method=none", *TWO_STEPS)
    tokenizer.add_tokens(["Answer"])
    tokenizer.save_pretrained(folder)
    assert "'Answer', whose id 258 lies beyond" in refusal(capsys, study.arguments(f"model.path={folder}"))


def test_t5_without_a_start_token_starts_with_its_pad_token(saved):
    edit_config(folder := saved("t5"), decoder_start_token_id=None)
    (folder / "generation_config.json").unlink()
    assert (
        gradient(learner_for(folder), mixed_batch(2))[0] == gradient(learner_for(model_folder("t5")), mixed_batch(2))[0]
    )


def test_a_tokenizer_without_offsets_is_refused_as_such(saved, study, capsys):
    folder = saved("t5")
    (folder / "tokenizer.json").unlink()
    transformers.ByT5Tokenizer().save_pretrained(folder)
    assert "such as ByT5's, is not supported" in refusal(capsys, study.arguments(f"model.path={folder}"))
    with pytest.raises(UserError, match="ByT5Tokenizer"):
        Encoder(load_tokenizer(folder), 9, 9, None)
