"""Encoder-decoder models, and the models that are refused."""

import json
import shutil

import pytest
import torch
import transformers
from helpers import options_in, refusal, settings_of
from models import (
    EOS,
    TWO_STEPS,
    answer_tokens,
    assert_same,
    demo_prompts,
    gradient,
    learner_for,
    mixed_batch,
    save_model,
)
from peft import AutoPeftModelForSeq2SeqLM
from tokenizers.processors import TemplateProcessing

import cl_sweep
from cl_sweep.data.streams import Sources
from cl_sweep.errors import UserError
from cl_sweep.model.fast.comparison import Comparison
from cl_sweep.model.fast.kernels import dropped
from cl_sweep.model.files import fetch_model
from cl_sweep.model.loading import load_tokenizer
from cl_sweep.train.build import build_encoder


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    folder = save_model("t5", tmp_path_factory.mktemp("t5"))
    tokenizer = load_tokenizer(folder)  # T5's ends every text with eos
    eos = tokenizer.eos_token
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"$A {eos}", special_tokens=[(eos, EOS)])
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def test_loss_gradients_and_outputs_equal_those_of_transformers_for_each_example_alone(t5, device):
    learner = learner_for(t5, "lora.dropout=0", f"compute.device={device}", "model.precision=fp32")
    batch, adapter, total = mixed_batch(3), learner_for(t5, "compute.path=plain").adapter, 0
    model, ours, outputs = adapter.model, gradient(learner, batch), learner.generate_tokens(batch)
    for item, output in zip(batch, outputs, strict=True):
        prompt, answer = (torch.tensor([ids]) for ids in (item.prompt, item.answer))
        total += model(input_ids=prompt, labels=answer).loss * len(item.answer)
        options = {"max_new_tokens": item.max_new_tokens, "decoder_start_token_id": 0, "eos_token_id": EOS}
        assert output == [
            token for token in model.generate(input_ids=prompt, **options)[0, 1:].tolist() if token != EOS
        ]
    (loss := total / sum(len(item.answer) for item in batch)).backward()
    assert_same(ours, (loss.item(), adapter.gradient))


def test_q_and_v_of_all_three_attentions_are_adapted_and_their_masks_survive_a_split(t5):
    targets = "lora.targets=[q,k,v,o,wo]"
    assert len(learner_for(t5).adapter.layer_names) == 2 * 3 * 2
    assert all(".block.1." in name for name in learner_for(t5, "lora.layers=1").adapter.layer_names)
    whole, split = (learner_for(t5, "lora.dropout=0.3", targets, f"compute.micro_batch_size={n}") for n in ("null", 2))
    assert_same(gradient(split, mixed_batch()), gradient(whole, mixed_batch()))
    assert gradient(whole, mixed_batch(), seed=1)[0] != gradient(whole, mixed_batch())[0]


@pytest.mark.parametrize("setting", ["compute.gradient_checkpointing=true", "lora.layers=1"])
def test_the_fast_path_has_the_plain_ones_masks_and_probes(t5, setting):
    fast, plain = (learner_for(t5, "lora.dropout=0.3", setting, f"compute.path={path}") for path in ("auto", "plain"))
    batch = mixed_batch()
    assert (fast.engine.name, plain.engine.name) == ("fast encoder-decoder", "encoder-decoder")
    assert_same(gradient(fast, batch), gradient(plain, batch))
    for ours, theirs in [
        (fast.features(batch), plain.features(batch)),
        (fast.probe(batch, False)[:2], plain.probe(batch, False)[:2]),
    ]:
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("path", ["auto", "plain"])
def test_the_backbones_dropout_is_seeded_acts_in_training_only_and_survives_checkpointing(t5, path):
    settings, batch = ("lora.dropout=0", f"compute.path={path}"), mixed_batch(3)
    without = learner_for(t5, *settings)
    dropping, recomputing = (
        learner_for(t5, *settings, "train.backbone_dropout=true", f"compute.gradient_checkpointing={flag}")
        for flag in ("false", "true")
    )
    state = torch.get_rng_state()
    assert_same(gradient(dropping, batch), gradient(recomputing, batch))
    assert len({gradient(dropping, batch, seed=seed)[0] for seed in (1, 1, 2)} | {gradient(without, batch)[0]}) == 3
    assert dropping.losses(batch).equal(without.losses(batch)) and torch.get_rng_state().equal(state)


def test_the_backward_pass_has_the_dropout_masks_of_the_forward_pass(t5, device):
    learner = learner_for(t5, "train.backbone_dropout=true", f"compute.device={device}", "model.precision=fp32")
    batch, start = mixed_batch(3), learner.weights.detach().clone()
    slope = learner.gradient(batch, dropout_seed=0)[1].clone()

    def loss_at(distance):
        learner.set_weights(start + distance * slope / slope.norm())
        return gradient(learner, batch)[0]

    assert (loss_at(0.002) - loss_at(-0.002)) / 0.004 == pytest.approx(slope.norm().item(), rel=0.005)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_doctor_compares_the_paths_without_the_backbones_dropout(t5, device, precision):
    settings = (t5, f"compute.device={device}", f"model.precision={precision}", "train.backbone_dropout=true")
    plain = learner_for(*settings, "compute.path=plain")
    comparison = Comparison(plain, mixed_batch(4))
    assert comparison.check(learner_for(*settings)).startswith("agrees") and max(comparison.usual.values()) < 0.1
    assert len({weight.dtype for weight in plain.adapter.model.parameters() if not weight.requires_grad}) == 1


def test_a_cpus_own_dropout_drops_at_its_rate_keeps_the_mean_and_follows_torchs_seed():
    x = torch.ones(999, 501, requires_grad=True)
    torch.manual_seed(0)
    first, second = dropped(x, 0.1), dropped(x, 0.1)
    torch.manual_seed(0)
    assert dropped(x, 0.1).equal(first) and not first.equal(second)
    assert (first == 0).float().mean().item() == pytest.approx(0.1, abs=0.002)
    assert first.mean().item() == pytest.approx(1, abs=0.003)
    assert torch.autograd.grad(first.sum(), x)[0].equal(first)


def test_training_with_dropout_attends_as_the_fused_kernel_does(t5, monkeypatch):
    rates = []
    monkeypatch.setattr("cl_sweep.model.fast.t5.dropped", lambda x, rate: rates.append((x.dim(), rate)) or x)
    with_dropout = gradient(learner_for(t5, "lora.dropout=0", "train.backbone_dropout=true"), mixed_batch(3))
    # In each of 2 blocks: 3 attentions for each example, 5 residual branches and 2 MLPs. Each stack has 2 more.
    assert sorted(rates) == [(2, 0.1)] * (2 * 7 + 4) + [(4, 0.1)] * (2 * 3 * 3)
    assert_same(with_dropout, gradient(learner_for(t5, "lora.dropout=0"), mixed_batch(3)))


def test_a_sharded_loss_is_the_mean_of_the_devices_means_however_the_batch_is_split(t5):
    whole, batch = learner_for(t5, "lora.dropout=0"), mixed_batch()
    losses, gradients = zip(*(gradient(whole, batch[device::2]) for device in range(2)), strict=True)
    sharded = learner_for(t5, "lora.dropout=0", "train.loss_shards=2", "compute.micro_batch_size=3")
    assert_same(gradient(sharded, batch), (sum(losses) / 2, sum(gradients) / 2))
    assert gradient(whole, batch)[0] != pytest.approx(sum(losses) / 2, abs=1e-4)


def test_the_prompt_ends_in_eos_and_the_answer_stands_alone(t5):
    settings, tokenizer = settings_of("data.max_input_tokens=99"), load_tokenizer(t5)
    task = Sources().load(settings, Sources().checksums(settings))[0]
    [row, *_], [item, *_] = task.train, build_encoder(settings, tokenizer, t5).encode_task(task).train
    assert list(item.prompt) == tokenizer(f"{task.instruction}\n{row.input}\nAnswer:").input_ids
    assert list(item.answer) == tokenizer(row.references[0]).input_ids and item.answer[-1] == item.prompt[-1] == EOS


# The others differ from one of these in their timing or their arithmetic on the weights alone.
USING_THE_MODEL = "gate,forecast,ewc,lwf,migu,moelora,sapt,ssr,sure,derpp,magmax"


def test_the_methods_and_cues_run(t5, study):
    assert set(USING_THE_MODEL.split(",")) < options_in("method")
    small = (
        *TWO_STEPS,
        "data.holdout=4",
        "eval.max_new_tokens=4",
        "clock.calibration_steps=1",
        "probe.interval=1",
        "train.warmup_steps=0",
    )
    runs = study.sweep(f"model.path={t5}", f"method={USING_THE_MODEL}", *small, "method.input_characters=8")
    assert len(runs) == 11 and all(run.result["provenance"]["path"] == "fast encoder-decoder" for run in runs)
    [gate, ssr] = [run for run in runs if run.result["method"] in ("gate", "ssr")]
    assert not any("memory is empty" in warning for warning in ssr.result["warnings"])
    assert any(step.get("cue_kl", 0) > 0 and "cue_perf" in step for step in gate.steps)


def test_plain_peft_loads_a_runs_adapter(t5, study):
    options = (f"model.path={t5}", "train.lr=0.02", "stream.orders=[[place,mood]]", "train.epochs=1", "method=olora")
    run = study.run(*options)
    final = run.predictions["after-02/02-mood.jsonl"]
    prompts, budget = demo_prompts("mood", final), answer_tokens("mood") - 1
    model, tokenizer = AutoPeftModelForSeq2SeqLM.from_pretrained(run.path / "adapter").eval(), load_tokenizer(t5)
    tokens = [
        model.generate(input_ids=tokenizer(text, return_tensors="pt").input_ids, max_new_tokens=budget)
        for text in prompts
    ]
    outputs = [tokenizer.decode(ids[0, 1:], skip_special_tokens=True).strip() for ids in tokens]
    assert outputs == [row["output"] for row in final] == cl_sweep.load_model(run.path).generate(prompts, budget)
    with model.disable_adapter():
        untrained = model.generate(
            input_ids=tokenizer(prompts[0], return_tensors="pt").input_ids, max_new_tokens=budget
        )
    assert untrained.tolist() != tokens[0].tolist()


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "bert"}, "is an encoder"),
        ({"model_type": "bart"}, "other than T5"),
        ({"model_type": "vit"}, "writes no text"),
        ({"model_type": "novel"}, "upgrade transformers"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "code.Config"}}, "remote code is never run"),
    ],
)
def test_an_unusable_model_is_refused_before_its_weights_are_fetched(tmp_path, monkeypatch, config, words):
    asked = []

    def download(name, revision, allow_patterns):
        asked.extend(allow_patterns)
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(UserError, match=words):
        fetch_model(settings_of("model.path=nobody/nothing").model, tmp_path)
    assert "config.json" in asked and not any("safetensors" in name or ".bin" in name for name in asked)


def test_an_encoder_in_a_folder_is_refused_too(t5, study, tmp_path, capsys):
    folder = shutil.copytree(t5, tmp_path / "bert")
    transformers.BertConfig().save_pretrained(folder)
    assert "an encoder" in refusal(capsys, study.arguments(f"model.path={folder}"))
