"""Gradient checkpointing, the frozen layers' cache and 4-bit weights leave the numbers alone."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import example, needs, refusal, runner_for, settings_of
from models import (
    ALL_LAYERS,
    EOS,
    assert_same,
    gradient,
    learner_for,
    mixed_batch,
    model_folder,
    one_instruction,
    outputs_in_plain_peft,
    reference_gradient,
    reference_output,
)
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from cl_sweep.model.fast.decoder import Block
from cl_sweep.model.fast.decoding import looping_on
from cl_sweep.model.fast.frozen import DiskCache
from cl_sweep.model.loading import load_tokenizer
from cl_sweep.model.tiny import tiny_folder


def count_blocks(monkeypatch):
    calls, call = [], Block.__call__
    monkeypatch.setattr(Block, "__call__", lambda block, *inputs: calls.append(block.index) or call(block, *inputs))
    return calls


def saved_bytes(learner, batch):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda kept: sizes.append(kept.nbytes) or kept, lambda kept: kept):
        gradient(learner, batch)
    return sum(sizes)


@pytest.mark.parametrize("architecture", ["qwen3", "gpt2", "t5"])
def test_gradient_checkpointing_keeps_less_and_gives_the_same(architecture):
    options = (model_folder(architecture), "lora.dropout=0.3")
    usual, recomputing = learner_for(*options), learner_for(*options, "compute.gradient_checkpointing=true")
    assert_same(gradient(recomputing, mixed_batch()), gradient(usual, mixed_batch()), 1e-6)
    assert saved_bytes(recomputing, mixed_batch()) < saved_bytes(usual, mixed_batch()) / 3


def test_a_gold_answer_that_the_model_gives_is_not_decoded(monkeypatch):
    learner, batch = learner_for(model_folder("qwen3")), one_instruction()
    expected = [reference_output(learner, item) for item in batch]
    calls = count_blocks(monkeypatch)
    assert learner.generate_tokens(batch) == expected and len(calls) > 2
    assert learner.engine.cache.shared == 20  # and the instruction's keys were held once
    calls.clear()
    right = [replace(item, answer=(*output, EOS)) for item, output in zip(batch, expected, strict=True)]
    assert learner.generate_tokens(right) == expected and calls == [0, 1]


@pytest.mark.parametrize(
    ("device", "repeated"),
    [("cpu", 1), ("cpu", 5), pytest.param("cuda", 1, marks=pytest.mark.gpu)],
    indirect=["device"],
)
def test_an_output_in_a_loop_is_read_and_not_decoded(monkeypatch, device, repeated):
    """With one repeated token, outputs are also taken for loops that are none."""
    monkeypatch.setattr("cl_sweep.model.fast.decoding.REPEATED_TOKENS", repeated)
    learner = learner_for(model_folder("qwen3"), f"compute.device={device}", "model.precision=fp32")
    plain = learner_for(model_folder("qwen3"), "compute.path=plain")
    for model in (learner.engine.model, plain.engine.model):
        model.lm_head.weight[1:] = 0  # with two tokens to choose from, a random model soon repeats itself
    batch = [replace(item, max_new_tokens=30 + at) for at, item in enumerate(one_instruction(4))]
    expected = plain.generate_tokens(batch)
    passes, probe = [], learner.engine.probe
    monkeypatch.setattr(learner.engine, "probe", lambda *it, **how: passes.append(it[0]) or probe(*it, **how))
    assert learner.generate_tokens(batch) == expected and len(passes) == 2


def test_a_loop_is_continued_to_the_limit_where_that_is_quicker():
    short, long = example(max_new_tokens=14), example(prompt=range(200), max_new_tokens=14)
    assert looping_on([short], [[9, 1, 2, 1, 2, 1, 2, 1]])[0].answer == (9, *[1, 2] * 6, 1)
    assert looping_on([short], [[9, 1, 2, 1, 2, 1, 2]]) is looping_on([long], [[1] * 8]) is None
    assert looping_on([short, short], [[1] * 8, [*range(8)]]) is looping_on([short], [[1]]) is None


def test_frozen_ranks_and_uneven_targets_equal_peft():
    for targets in (ALL_LAYERS, "lora.targets=[layers.0.self_attn.k_proj,up_proj]"):
        learner = learner_for(model_folder("mistral"), "lora.dropout=0", targets)
        moved = learner.weights.detach().clone()
        learner.adapter.grow(seed=0)
        learner.set_weights(moved.flip(0))
        assert learner.engine.stacked.can_serve == (targets == ALL_LAYERS)
        assert_same(gradient(learner, mixed_batch()), reference_gradient(learner, mixed_batch()))


@pytest.mark.parametrize("architecture", ["qwen3", "sliding"])
def test_cached_frozen_layers_give_what_peft_does(tmp_path, monkeypatch, architecture):
    def cached(limit=10**9):
        learner = learner_for(model_folder(architecture), "lora.layers=1", "lora.dropout=0")
        learner.engine.cache_frozen_blocks(DiskCache(tmp_path / str(limit), "model", limit))
        return learner

    learner, batches = cached(), (mixed_batch(4), one_instruction(3))
    config = LoraConfig(r=8, lora_alpha=32, target_modules=["q_proj", "v_proj"], layers_to_transform=[1])
    peft = get_peft_model(AutoModelForCausalLM.from_pretrained(model_folder(architecture)), config)
    peft.load_state_dict(learner.adapter.model.state_dict())
    found = [(gradient(learner, batch), learner.generate_tokens(batch)) for batch in batches]
    for batch, (slope, outputs) in zip(batches, found, strict=True):
        assert_same(slope, reference_gradient(learner, batch))
        assert outputs == [reference_output(learner, item) for item in batch]
        ids = torch.tensor([batch[0].prompt])
        torch.testing.assert_close(learner.logits(batch)[0][0], peft(ids).logits[0, -1], atol=1e-4, rtol=0)

    calls = count_blocks(monkeypatch)
    assert gradient(cached(), batches[0])[1].equal(found[0][0][1]) and calls == [1]
    # Neither a full cache nor a damaged one changes a bit.
    [file] = (tmp_path / str(10**9)).iterdir()
    content = file.read_bytes()
    file.write_bytes(content[:500] + bytes(100) + content[600:-10])
    for other in (cached(), cached(limit=30_000)):
        for batch, (slope, outputs) in zip(batches, found, strict=True):
            assert gradient(other, batch)[1].equal(slope[1]) and other.generate_tokens(batch) == outputs
    assert 0 < sum(path.stat().st_size for path in (tmp_path / "30000").iterdir()) <= 30_000


def test_a_study_computes_its_frozen_layers_once(study, monkeypatch):
    options = ("lora.layers=1", "stream.orders=[[place,mood]]", "train.epochs=1", "method=none")
    cold = study.run(*options)
    final = cold.predictions["after-02/02-mood.jsonl"]
    assert outputs_in_plain_peft(cold.path / "adapter", "mood", final) == [row["output"] for row in final]

    [file] = (study.output_dir / "default" / ".frozen_layers").iterdir()
    size, calls = file.stat().st_size, count_blocks(monkeypatch)
    learner = (runner := runner_for(study, *options, "method=mix", "seed=1")).learner
    gradient(learner, runner.stage.batch(1))
    assert calls == [1] and file.stat().st_size == size and learner.cache_seconds == 0 < cold.result["cache_seconds"]


def test_targets_that_begin_at_another_block_do_not_share_its_cache(study, tmp_path):
    deeper = {"num_hidden_layers": 3, "layer_types": ["full_attention"] * 3}
    config = AutoConfig.from_pretrained(tiny_folder(settings_of().data.cache), **deeper)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "deeper")
    load_tokenizer(tiny_folder(settings_of().data.cache)).save_pretrained(tmp_path / "deeper")
    for targets in ("q_proj", "layers.2.self_attn.q_proj"):
        options = f"model.path={tmp_path / 'deeper'}", "lora.layers=2", f"lora.targets=[{targets}]", "lora.dropout=0"
        runner = runner_for(study, *options, "method=none")
        batch = runner.stage.batch(1)
        assert runner.learner.engine.frozen
        assert_same(gradient(runner.learner, batch), reference_gradient(runner.learner, batch))


def test_processes_that_fill_a_cache_at_once_see_each_other_and_keep_near_its_limit(tmp_path, caplog):
    caches = [DiskCache(tmp_path, "model", 50_000) for _ in range(4)]
    for at in range(0, 200, 8):
        for cache in caches:
            cache.refresh()
        for key in range(at, at + 8):
            caches[key % 4].put(key.to_bytes(16), bytes([key]) * 1000)
    assert 45_000 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 50_000 + 4 * 2000
    assert caches[0].get((3).to_bytes(16)) == bytes([3]) * 1000 and "compute.frozen_cache_gb" in caplog.text


def test_a_cache_whose_folder_is_deleted_or_cannot_be_written_only_lacks_entries(tmp_path, caplog):
    cache, key = DiskCache(tmp_path / "cache", "model", 10**6), bytes(16)
    cache.put(key, b"content")
    shutil.rmtree(cache.folder)
    assert cache.get(key) is None
    cache.folder.touch()
    cache.put(key, b"content")
    assert cache.get(key) is None and "Cannot add to" in caplog.text


def test_a_full_cache_drops_the_file_that_was_used_longest_ago_but_none_in_use(tmp_path):
    def opened(name):
        cache = DiskCache(tmp_path, name, 3200)
        cache.refresh()
        return cache

    def names():
        return sorted(path.name.partition("-")[0] for path in tmp_path.iterdir())

    for at, name in enumerate(["read again", "oldest", "younger"]):
        (cache := opened(name)).put(bytes(16), bytes(1000))
        os.utime(cache.own, (at, at))
    new = opened("new")
    assert opened("read again").get(bytes(16))
    new.put(bytes(16), bytes(1000))
    assert names() == ["new", "read again", "younger"]
    for key in (1, 2):
        new.put(key.to_bytes(16), bytes(1000))
    assert names() == ["new", "read again"] and new.is_full


def test_only_an_edit_to_the_models_code_orphans_their_cache(study, monkeypatch):
    def name():
        return runner_for(study, "lora.layers=0.2").learner.engine.frozen.disk.name

    first = name()
    monkeypatch.setattr("cl_sweep.train.result.code_version", lambda: "another")
    assert name() == first
    monkeypatch.setattr("cl_sweep.model.build.CODE", "another")
    assert name() != first


@pytest.mark.parametrize(("architecture", "path"), [("qwen3", "auto"), ("qwen3", "plain"), ("gpt2", "plain")])
def test_features_give_the_logits_back_and_are_small_unless_the_model_caps_them(architecture, path):
    learner, batch = learner_for(model_folder(architecture), f"compute.path={path}"), mixed_batch()
    if architecture == "gpt2":
        learner.engine.model.register_forward_hook(
            lambda _, inputs, output: replace(output, logits=output.logits.tanh())
        )
    features = learner.features(batch)
    torch.testing.assert_close(list(map(learner.logits_from, features)), learner.logits(batch), atol=1e-4, rtol=0)
    assert (features[0].shape[-1] < 257) == (architecture != "gpt2")


def test_too_many_layers_are_refused(study, capsys):
    assert "the model's 2 layers" in refusal(capsys, study.arguments("lora.layers=3"))


FOUR_BITS = """
import sys, torch
from helpers import Study, settings_of
from models import *
from pathlib import Path
import cl_sweep
from cl_sweep.model.tiny import tiny_folder

folder, study = tiny_folder(settings_of().data.cache), Study(Path(sys.argv[1]))
learner, batch = learner_for(folder, "model.quantization=nf4", "lora.dropout=0"), mixed_batch(2)
assert learner.engine.name == "fast" and learner.engine.decoder.blocks[0].down.layers[0].weight.dtype == torch.uint8
expected = reference_gradient(learner, batch)
assert learner.generate_tokens(batch) == [reference_output(learner, item) for item in batch]
assert_same(gradient(learner, batch), expected)
assert 1e-3 < abs(expected[0] - gradient(learner_for(folder, "lora.dropout=0"), batch)[0]) < 0.5
run = study.run("model.quantization=nf4", "method=olora", *TWO_STEPS)
assert run.result["identity"]["model"]["quantization"] == "nf4"
assert len(cl_sweep.load_model(run.path, device="cpu").generate(["a"], 2)) == 1
"""


def test_a_4_bit_backbone_trains_also_after_an_evaluation(tmp_path):
    extra = Path(sys.prefix) / "4bit"
    needs(extra.is_dir(), "bitsandbytes, which `make setup` installs")
    paths = [extra, Path(__file__).parent, Path(__file__).parent.parent]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", FOUR_BITS, str(tmp_path)], env=environment, check=True)


def test_without_bitsandbytes_4_bits_are_refused_at_once(study, capsys, monkeypatch):
    monkeypatch.setattr("cl_sweep.model.files.find_spec", lambda name: None)
    assert ".[4bit]" in refusal(capsys, study.arguments("model.quantization=nf4"))
