"""The fast path against transformers' own forward pass, and the learner's arithmetic."""

from dataclasses import replace

import pytest
import torch
from helpers import example, train_settings
from models import (
    ALL_LAYERS,
    CONFIGS,
    EOS,
    assert_same,
    gradient,
    learner_for,
    mixed_batch,
    model_folder,
    reference_gradient,
    reference_logits,
    reference_output,
)
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq, Trainer, TrainingArguments

from cl_sweep.model.fast.kernels import Kernels, OneDnnProduct, has_onednn, multiplies_bf16
from cl_sweep.replay import KlCue, PerfCue
from cl_sweep.replay.probes import Prober


def take_step(learner, batch, optimizer, lr):
    return learner.update(*learner.gradient(batch, 0), optimizer, lr)


@pytest.mark.parametrize(
    ("architecture", "device"),
    [
        *((name, "cpu") for name in CONFIGS),
        *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ("sliding", "gpt2")),
    ],
    indirect=["device"],
)
def test_loss_gradients_and_outputs_equal_transformers(architecture, device):
    options, batch = (model_folder(architecture), "lora.dropout=0", "model.precision=fp32"), mixed_batch(5)
    learner, plain = learner_for(*options, f"compute.device={device}"), learner_for(*options, "compute.path=plain")
    assert learner.engine.name == ("plain" if architecture in ("mixed", "phi", "capped", "gpt2") else "fast")
    assert_same(gradient(learner, batch), reference_gradient(plain, batch))
    assert learner.generate_tokens(batch) == [reference_output(plain, item) for item in batch]


@pytest.mark.parametrize(("architecture", "targets"), [("qwen3", "lora.r=8"), ("llama", ALL_LAYERS)])
def test_both_paths_agree_even_with_dropout(monkeypatch, architecture, targets, device):
    # As for a model of real size.
    monkeypatch.setattr("cl_sweep.model.fast.kernels.MIN_WEIGHTS", 0)
    monkeypatch.setattr("cl_sweep.model.fast.decoder.MLP_PIECE_TOKENS", 50)
    options = (
        model_folder(architecture),
        "lora.dropout=0.3",
        targets,
        f"compute.device={device}",
        "model.precision=fp32",
    )
    fast, plain, batch = learner_for(*options), learner_for(*options, "compute.path=plain"), mixed_batch(4)
    assert_same(found := gradient(fast, batch), gradient(plain, batch))
    assert found[0] != gradient(fast, batch, seed=1)[0]
    assert fast.generate(batch) == plain.generate(batch)


def test_dropout_drops_at_its_rate_and_keeps_the_mean(device):
    adapter = learner_for(model_folder("llama"), "lora.dropout=0.05", f"compute.device={device}").adapter
    adapter.masks.draw(0, 20_000, None)
    dropout = adapter.masks.dropouts[-1]
    assert not dropout.keep.equal(adapter.masks.dropouts[0].keep)
    output = dropout(torch.ones(20_000, dropout.width, device=device))
    assert (output == 0).float().mean().item() == pytest.approx(0.05, abs=0.001)
    assert output.mean().item() == pytest.approx(1, abs=0.002)


@pytest.mark.parametrize("path", ["auto", "plain"])
def test_rows_that_stop_early_leave_the_others_alone(path):
    learner, batch = learner_for(model_folder("qwen3"), f"compute.path={path}"), mixed_batch(9)
    learner.stop_token = learner.generate_tokens(batch)[5][2]  # a token that this model does produce
    expected = [reference_output(learner, item) for item in batch]
    assert len(expected[5]) <= 2 and learner.generate_tokens(batch) == expected


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_no_example_attends_to_another(device, precision):
    learner = learner_for(model_folder("qwen3"), f"compute.device={device}", f"model.precision={precision}")
    batch = mixed_batch()
    changed = [replace(batch[0], prompt=(*batch[0].prompt[:9], 7, 7, 7, 7, 7)), *batch[1:]]
    before, after = (learner.probe(examples, generate=False).hidden for examples in (batch, changed))
    assert [torch.equal(a, b) for a, b in zip(before, after, strict=True)] == [False] + [True] * 6


def test_the_instruction_is_computed_once():
    batch = [example([1, 2, 3, 10 + at], [5, EOS], shared=3) for at in range(8)]
    assert len(learner_for(model_folder("qwen3")).engine.layout(batch).tokens) == 3 + 8 * 2


def test_a_probe_that_follows_the_gold_answer_decodes_what_greedy_does():
    learner, batch = learner_for(model_folder("llama")), mixed_batch()
    greedy = learner.generate_tokens(batch)
    # Gold answers that agree with the model for none, some or all of its tokens, and beyond its limit.
    golden = [
        replace(item, answer=(*output[: 2 * at], 1, 1, EOS))
        for at, (item, output) in enumerate(zip(batch, greedy, strict=True))
    ]
    assert learner.probe(golden, generate=True).outputs == learner.generate(batch)


@pytest.mark.parametrize("micro_batch", ["null", "1"])
def test_the_loss_is_a_mean_over_tokens_however_it_is_split(monkeypatch, micro_batch):
    learner = learner_for(model_folder("qwen3"), f"compute.micro_batch_size={micro_batch}")

    def logits(batch, layout):
        losses = torch.tensor([4.0 if len(item.answer) == 1 else 1.0 for item in batch for _ in item.answer])
        return torch.stack([(-losses).exp(), 1 - (-losses).exp()], dim=1).log().requires_grad_()

    monkeypatch.setattr(learner.engine, "answer_logits", logits)
    assert gradient(learner, [example(answer=[0]), example(answer=[0] * 9)])[0] == pytest.approx(1.3)


@pytest.mark.parametrize("path", ["auto", "plain"])
def test_the_stop_token_keeps_its_loss_when_it_is_also_the_pad_token(path):
    learner = learner_for(model_folder("qwen3"), f"compute.path={path}", "lora.dropout=0")
    assert learner.tokenizer.pad_token_id == learner.tokenizer.eos_token_id == EOS
    batch = [example([1, 2], [EOS]), example([3, 4, 5, 6, 7], [EOS])]
    expected = sum(-reference_logits(learner, item).log_softmax(-1)[0, EOS].item() for item in batch) / 2
    assert gradient(learner, batch)[0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("can't allocate memory")]
)
def test_running_out_of_memory_splits_the_batch_and_gives_the_same_update(monkeypatch, error):
    learner, batch = learner_for(model_folder("qwen3"), "lora.dropout=0.2"), mixed_batch()
    expected, outputs = gradient(learner, batch), learner.generate(batch)

    def small_memory(work):
        def attempt(part, *rest):
            # The second part fails after the first has added to the gradient.
            if len(part) > 4 or (len(part) > 2 and part[0].id != "0"):
                raise error
            return work(part, *rest)

        return attempt

    for name in ("answer_logits", "generate"):
        monkeypatch.setattr(learner.engine, name, small_memory(getattr(learner.engine, name)))
    assert_same(gradient(learner, batch), expected, 1e-5)
    assert learner.generate(batch) == outputs


def test_training_equals_trainer_with_peft(tmp_path):
    learner = learner_for(model_folder("llama"), "lora.dropout=0", "train.clip=0.5", moved=False)
    batch, train = mixed_batch(12), train_settings(lr=2e-3, warmup_steps=2)
    config = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, target_modules=["q_proj", "v_proj"])
    theirs = get_peft_model(AutoModelForCausalLM.from_pretrained(model_folder("llama")), config)
    theirs.load_state_dict(learner.adapter.model.state_dict())
    rows = [{"input_ids": [*e.prompt, *e.answer], "labels": [-100] * len(e.prompt) + [*e.answer]} for e in batch]
    arguments = TrainingArguments(
        tmp_path,
        per_device_train_batch_size=2,
        num_train_epochs=1,
        learning_rate=2e-3,
        warmup_steps=2,
        max_grad_norm=0.5,
        train_sampling_strategy="sequential",
        use_cpu=True,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    Trainer(theirs, arguments, DataCollatorForSeq2Seq(learner.tokenizer), rows).train()

    optimizer, start = learner.new_optimizer(), learner.weights.detach().clone()
    for step in range(1, 7):
        before = learner.weights.detach().clone()
        _, l2 = take_step(learner, batch[2 * step - 2 : 2 * step], optimizer, train.lr_at(step, 6))
        assert l2 == pytest.approx((learner.weights - before).norm().item(), rel=1e-5)
    expected = torch.cat([weight.flatten() for weight in theirs.parameters() if weight.requires_grad])
    assert (learner.weights - expected).norm() < 1e-3 * (expected - start).norm()


def test_under_bf16_the_adapter_and_its_optimiser_stay_fp32(device):
    options = (model_folder("qwen3"), "lora.dropout=0", f"compute.device={device}")
    learner, exact = learner_for(*options, "model.precision=bf16"), learner_for(*options, "model.precision=fp32")
    assert gradient(learner, mixed_batch())[0] == pytest.approx(gradient(exact, mixed_batch())[0], abs=0.05)
    assert torch.cosine_similarity(learner.adapter.gradient, exact.adapter.gradient, dim=0) > 0.99
    optimizer = learner.new_optimizer()
    _, l2 = take_step(learner, mixed_batch(), optimizer, 1e-6)
    assert l2 == pytest.approx(
        1e-6 * len(learner.weights) ** 0.5, rel=0.02
    )  # Adam's first step moves each weight by lr
    assert {learner.weights.dtype, optimizer.state_dict()["state"][0]["exp_avg"].dtype} == {torch.float32}
    assert learner.engine.model.lm_head.weight.dtype == torch.bfloat16
    assert len(learner.probe(mixed_batch(2), generate=True).outputs) == 2


@pytest.mark.parametrize("architecture", ["qwen3", "capped"])
def test_the_probers_readings(architecture):
    learner, probes = learner_for(model_folder(architecture)), mixed_batch(8)
    probes = [
        replace(item, references=(output,)) for item, output in zip(probes, learner.generate(probes), strict=True)
    ]
    prober = Prober(learner, [KlCue(), PerfCue()], kl_count=6)
    prober.use(probes)
    prober.take_snapshot()
    before = [reference_logits(learner, item).log_softmax(-1) for item in probes]
    unmoved = prober.measure()
    assert (unmoved.kl, unmoved.hidden_change, unmoved.score) == (pytest.approx(0, abs=1e-6), 0, 1)

    learner.set_weights(learner.weights.detach() * 1.3)
    weights, random_state = learner.weights.detach().clone(), torch.get_rng_state()
    reading = prober.measure()
    assert torch.equal(learner.weights, weights) and torch.equal(torch.get_rng_state(), random_state)
    now = [reference_logits(learner, item).log_softmax(-1) for item in probes]
    kl = [(p.exp() * (p - q)).sum(-1).mean().item() for p, q in zip(before[:6], now[:6], strict=True)]
    losses = [-q[range(len(q)), item.answer].mean().item() for q, item in zip(now, probes, strict=True)]
    kept = [output == item.references[0] for output, item in zip(learner.generate(probes), probes, strict=True)]
    assert reading.kl == pytest.approx(sum(kl) / 6, rel=1e-3)
    assert reading.loss == pytest.approx(sum(losses) / 8, rel=1e-4)
    assert reading.entropy == pytest.approx(sum(-(q.exp() * q).sum(-1).mean().item() for q in now) / 8, rel=1e-4)
    assert (reading.score, reading.baseline_score) == (sum(kept) / 8, 1)
    assert (prober.cost.steps, prober.cost.tokens) == (3, 3 * sum(item.length for item in probes))


def test_the_fisher_is_the_mean_squared_gradient_of_the_log_likelihood():
    learner, batch = learner_for(model_folder("qwen3"), "lora.dropout=0.5"), mixed_batch(3)
    squares = [(reference_gradient(learner, [item])[1] * len(item.answer)) ** 2 for item in batch]
    torch.testing.assert_close(learner.fisher(batch), sum(squares) / 3, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(("architecture", "arranged_up_to"), [("qwen3", 0), ("llama", 10**9)])
def test_bf16_on_a_cpu_follows_fp32(monkeypatch, architecture, arranged_up_to):
    monkeypatch.setattr("cl_sweep.model.fast.kernels.MAX_ARRANGED_WEIGHTS", arranged_up_to)
    monkeypatch.setattr("cl_sweep.model.fast.kernels.MIN_WEIGHTS", 0)
    exact = learner_for(model_folder(architecture), "compute.path=plain")
    rounded = learner_for(model_folder(architecture), "model.precision=bf16")
    if has_onednn():
        product = rounded.engine.model.lm_head.forward
        is_torchs_own = multiplies_bf16() and not arranged_up_to
        assert isinstance(product, OneDnnProduct) != is_torchs_own
        assert is_torchs_own or product.forwards.is_mkldnn == bool(arranged_up_to)
    for batch in (mixed_batch(), mixed_batch()[:1]):  # the arranged weights serve any number of tokens
        (loss, slope), (exact_loss, exact_slope) = gradient(rounded, batch), gradient(exact, batch)
        assert loss == pytest.approx(exact_loss, rel=0.01)
        assert (slope - exact_slope).norm() < 0.1 * exact_slope.norm()


@pytest.mark.skipif(not has_onednn(), reason="these kernels are for x86")
@pytest.mark.parametrize("arranged_up_to", [0, 10**9])
@pytest.mark.parametrize("widened", [False, True])
def test_a_bf16_product_is_the_exact_one_rounded_once(monkeypatch, arranged_up_to, widened):
    monkeypatch.setattr("cl_sweep.model.fast.kernels.MAX_ARRANGED_WEIGHTS", arranged_up_to)
    monkeypatch.setattr("cl_sweep.model.fast.kernels.MIN_WEIGHTS", 0)
    if widened:
        monkeypatch.setattr("cl_sweep.model.fast.kernels.multiplies_bf16", lambda: False)
    model = AutoModelForCausalLM.from_pretrained(model_folder("llama"), dtype=torch.bfloat16).requires_grad_(False)
    layer, generator = model.lm_head, torch.Generator().manual_seed(0)

    def small_whole_numbers(*shape):  # fp32 sums them exactly in any order, and bf16 does not
        return torch.randint(-99, 100, shape, generator=generator).bfloat16()

    layer.weight.copy_(small_whole_numbers(*layer.weight.shape))
    layer.bias = torch.nn.Parameter(small_whole_numbers(layer.out_features), requires_grad=False)
    Kernels(model).install(model)
    x, slope = small_whole_numbers(5, layer.in_features).requires_grad_(), small_whole_numbers(5, layer.out_features)
    output = layer(x)
    output.backward(slope)
    assert torch.equal(output, (x.double() @ layer.weight.double().T + layer.bias.double()).bfloat16())
    assert torch.equal(x.grad, (slope.double() @ layer.weight.double()).bfloat16())
    assert torch.equal(layer(x.detach()), output)


def test_without_torchs_private_operations_the_results_are_the_same(monkeypatch):
    monkeypatch.setattr("cl_sweep.model.fast.kernels.MIN_WEIGHTS", 0)
    usual, batch = learner_for(model_folder("qwen3")), mixed_batch()[::3]  # with one instruction
    expected = gradient(usual, batch), usual.generate(batch)
    monkeypatch.setattr("cl_sweep.model.fast.kernels.OPERATIONS", ("_renamed",))
    monkeypatch.setattr("cl_sweep.model.fast.decoding.ATTENTION_WITH_SUMS", "_renamed")
    public = learner_for(model_folder("qwen3"))
    with torch.profiler.profile() as profile:
        found = gradient(public, batch), public.generate(batch)
    assert not any("mkldnn::" in event.key for event in profile.key_averages())
    assert_same(found[0], expected[0])
    assert found[1] == expected[1] and (usual.engine.cache.shared, public.engine.cache.shared) == (9, 0)
