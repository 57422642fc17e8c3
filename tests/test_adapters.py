"""adapter=full, dora and rslora, against transformers and PEFT."""

import shutil
from collections import namedtuple

import peft
import pytest
import torch
import transformers
from helpers import hash_of, options_in, plan, refusal, settings_of, write, write_plugin
from interruptions import run_in_pieces
from models import TWO_STEPS, demo_prompts, learner_for, mixed_batch, model_folder, reference_logits
from torch.testing import assert_close

import cl_sweep
from cl_sweep.cli import main
from cl_sweep.errors import UserError

NEED_PAIRS = {"clora", "gainlora", "inclora", "inflora", "moelora", "nlora", "olora", "sapt", "sdlora", "treelora"}


def loss_in(model, batch):
    """Of a plain model, one example at a time."""
    total = 0
    for item in batch:
        ids, labels = item.prompt + item.answer, (-100,) * len(item.prompt) + item.answer
        ids, labels = (item.prompt, item.answer) if model.config.is_encoder_decoder else (ids, labels)
        total += model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss * len(item.answer)
    return total / sum(len(item.answer) for item in batch)


@pytest.mark.parametrize("architecture", ["llama", "t5", "capped"])
def test_full_fine_tuning_takes_the_steps_of_plain_torch_and_saves_them(architecture, monkeypatch, tmp_path):
    monkeypatch.setattr("cl_sweep.model.full.PIECE_WEIGHTS", 5000)
    folder, batch = model_folder(architecture), mixed_batch(4)
    learner = learner_for(folder, "adapter=full", "compute.micro_batch_size=3", "train.weight_decay=0.1", moved=False)
    kind = transformers.AutoModelForSeq2SeqLM if architecture == "t5" else transformers.AutoModelForCausalLM
    theirs = kind.from_pretrained(folder)
    ours, optimizer = learner.new_optimizer(), torch.optim.AdamW(theirs.parameters(), 1e-3, weight_decay=0.1)
    for _ in range(2):
        before = learner.weights.detach().clone()
        loss, length = learner.update(*learner.gradient(batch, dropout_seed=0), ours, 1e-3)
        optimizer.zero_grad()
        (expected := loss_in(theirs, batch)).backward()
        assert torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1) > 1
        optimizer.step()
        assert (loss, length) == pytest.approx((expected.item(), (learner.weights - before).norm().item()), rel=1e-4)
    learner.adapter.save(tmp_path, learner.tokenizer, "", None)
    saved = kind.from_pretrained(tmp_path)
    assert loss_in(saved, batch).item() == pytest.approx(loss_in(theirs, batch).item(), rel=1e-4)
    assert saved.generation_config.eos_token_id == 256 and len(ours.param_groups[0]["params"]) > 3
    with learner.adapter.switched_off():
        assert_close(learner.gradient(batch, None)[0], loss_in(kind.from_pretrained(folder), batch).detach())


def test_in_bf16_the_weights_stay_in_fp32_so_that_small_steps_count(device):
    batch, folder = mixed_batch(3), model_folder("llama")
    exact, rounded = (
        learner_for(folder, "adapter=full", f"model.precision={it}", f"compute.device={device}", moved=False)
        for it in ("fp32", "bf16")
    )
    (_, expected), (loss, found) = (learner.gradient(batch, 0) for learner in (exact, rounded))
    assert torch.cosine_similarity(found, expected, dim=0) > 0.99
    assert not found.equal(expected) or device == "cuda"  # the simulated GPU has no autocast
    assert rounded.update(loss, found, rounded.new_optimizer(), 1e-6)[1] > 1e-6 * len(found) ** 0.5 / 2


@pytest.mark.parametrize("kind", ["dora", "rslora"])
def test_pefts_variants_grow_and_are_saved_as_peft_reads_them(kind, tmp_path):
    folder, [item] = model_folder("llama"), mixed_batch(1)
    learner = learner_for(folder, f"adapter={kind}", moved=False)
    untrained = learner.logits([item])
    learner.set_weights(learner.weights + 0.05 * torch.randn(len(learner.weights), generator=torch.manual_seed(0)))
    trained = learner.logits([item])
    assert learner.adapter.scale == pytest.approx({"dora": 32 / 8, "rslora": 32 / 8**0.5}[kind])
    assert len({learner.gradient([item], seed)[0].item() for seed in (None, 1, 2)}) == 3  # dropout acts
    learner.adapter.grow(seed=0)
    assert_close(learner.logits([item]), trained, atol=1e-4, rtol=0)
    with learner.adapter.switched_off():
        assert_close(learner.logits([item]), untrained, atol=1e-4, rtol=0)
    learner.adapter.save(tmp_path, None, str(folder), None)
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path).eval()
    learner.adapter.backbone = loaded
    assert_close([reference_logits(learner, item)], trained, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "settings",
    ["adapter=full method=gate ema.decay=0.5", "adapter=dora method=migu+olora", "method=osft+mix schedule=end"],
)
def test_a_run_resumes_exactly_and_its_model_loads(study, monkeypatch, settings):
    arguments = *TWO_STEPS, "train.epochs=2", "eval.limit=3", "train.lr=0.01", *settings.split()
    whole = study.run(*arguments, "study=whole")
    assert run_in_pieces(study, monkeypatch, arguments, 7).essence() == whole.essence()
    rows = whole.predictions["after-02/02-place.jsonl"]
    outputs = cl_sweep.load_model(whole.path).generate(demo_prompts("place", rows), 3)
    assert any(outputs) and all(
        row["output"].startswith(it.rstrip("\ufffd")) for it, row in zip(outputs, rows, strict=True)
    )


def test_all_methods_but_those_that_need_pairs_train_all_weights(study):
    works = options_in("method") - NEED_PAIRS - options_in("schedule") | {"none"}
    for name in NEED_PAIRS:
        with pytest.raises(UserError, match=f"method={name} needs LoRA's pair"):
            plan("adapter=full", f"method={name}")
    shorter = "method.task_steps=1", "method.input_characters=20", "method.keep_unfinished=true", "method.samples=2"
    runs = study.sweep(*TWO_STEPS, *shorter, "train.warmup_steps=0", "adapter=full", f"method={','.join(works)}")
    weights = {run.result["method"]: max(run.path.glob("adapter/**/model.safetensors")).read_bytes() for run in runs}
    # In so short a run, A-GEM meets no conflict.
    alike = {name for name in works if weights[name] == weights["none"]}
    assert alike <= {"none", "agem"} and len(runs) == len(works) and not list(study.output_dir.glob("*/.first_tasks"))


def test_what_cannot_work_is_refused(study, capsys, tmp_path, monkeypatch):
    for settings, words in {
        "adapter=dora method=moelora": "method=moelora weighs the pairs",
        "adapter=lora method=osft": "method=osft trains factors",
        "adapter=full model.quantization=nf4": "cannot train quantised",
        "adapter=full method=tasl launcher.gpus=2": "method=tasl needs whole matrices",
    }.items():
        assert words in refusal(capsys, study.arguments(*settings.split()))
    plugin = write_plugin(tmp_path, "class Mine(Method):\n    def begin_task(self, model, task): model.layers()[0].A")
    assert study.main(*plugin, "adapter=full") == 1 and "needs LoRA's pair" in "".join(capsys.readouterr())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(10**6))
    assert study.main("adapter=full") == 1 and "Make room" in "".join(capsys.readouterr())


def test_full_has_its_own_rate_and_no_use_for_loras_keys():
    rates = [settings_of(*it.split()).train.lr for it in ("adapter=dora", "adapter=full", "method=osft train.lr=1")]
    assert rates == [5e-3, 1e-4, 1] and settings_of("method=osft").adapter == "full"
    assert hash_of("adapter=full") == hash_of("adapter=full", "lora.r=2")
    assert len({hash_of(f"adapter={kind}", "train.lr=1e-3") for kind in options_in("adapter")}) == 4


def test_a_recipe_may_choose_the_adapter_and_its_rate(tmp_path):
    recipe = "# @package _global_\ndefaults: [smoke, _self_]\nadapter: full\ntrain: {lr: 2.0e-5}"
    write(tmp_path / "recipe" / "mine.yaml", recipe)
    [run], [typed] = (plan("recipe=mine", *more, config_dirs=[tmp_path]) for more in ((), ["adapter=lora"]))
    assert (run.settings.adapter, run.settings.train.lr, typed.settings.adapter) == ("full", 2e-5, "lora")


def test_each_adapter_has_its_own_row_and_first_task(study, capsys):
    runs = study.sweep(*TWO_STEPS, "method=none", "adapter=lora,rslora,full", "train.lr=1e-3")
    assert len({run.losses[-1] for run in runs}) == 3 and not any(run.reused for run in runs)
    assert main(["tables", str(study.output_dir)]) == 0
    assert "No replay (all weights)" in capsys.readouterr().out
    assert sorted(cl_sweep.load_results(study.output_dir)["adapter"]) == ["full", "lora", "rslora"]
