"""The built-in methods against their definitions: worked numbers and limiting cases."""

import json
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from helpers import LEARNS, Study, advance_to, example, runner_for, stage
from hypothesis import given
from hypothesis import strategies as st
from models import outputs_in_plain_peft

from cl_sweep.methods.agem import project
from cl_sweep.methods.derpp import DerPlusPlus
from cl_sweep.methods.ewc import Ewc
from cl_sweep.methods.interface.memory import Memory
from cl_sweep.methods.olora import OLora
from cl_sweep.model.layer import Layer

ALONE = ("compute.reuse_first_task=false", "memory.fraction=0.3")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    study = Study(tmp_path_factory.mktemp("methods"))
    return {run.result["method"]: run for run in study.sweep(*ALONE, "method=none,agem,derpp,olora")}


@pytest.mark.parametrize(("new", "expected"), [([1.0, -2.0], [1.5, -1.5]), ([1.0, 2.0], [1.0, 2.0])])
@pytest.mark.parametrize("scale", [1, 1e-30])
def test_agem_against_values_worked_on_paper(new, expected, scale):
    assert project(torch.tensor(new), scale * torch.ones(2)).tolist() == pytest.approx(expected)


@given(st.lists(st.tuples(st.integers(-9, 9), st.integers(-9, 9)), min_size=1, max_size=6))
def test_agems_step_never_opposes_the_memory(pairs):
    new, old = torch.tensor(pairs, dtype=torch.float32).T
    assert project(new, old) @ old >= -1e-4


@pytest.mark.parametrize(("projects", "holds"), [("step", True), ("gradient", False)])
def test_agems_guarantee_holds_under_adamw_only_for_the_projected_step(study, monkeypatch, projects, holds):
    runner = advance_to(runner_for(study, *LEARNS, "method=agem", f"method.projects={projects}"), 1)
    gradient, gradients, rises = runner.model.gradient, [], []
    monkeypatch.setattr(runner.model, "gradient", lambda batch: gradients.append(gradient(batch)) or gradients[-1])
    for _ in range(20):
        before = runner.model.weights.detach().clone()
        runner.advance()
        rises.append(torch.cosine_similarity(runner.model.weights.detach() - before, gradients[-1], dim=0))
    assert (max(rises) < 1e-4) == holds


def test_ewcs_default_does_not_vanish_with_the_fisher():
    heart = torch.tensor([1e-12, 3e-12])  # the Fisher of a task that is learned by heart
    penalties = []
    for strength in (None, 1000):
        ewc, model = Ewc(strength), SimpleNamespace(fisher=lambda examples: heart, weights=torch.zeros(2))
        ewc.begin_task(model, replace(stage(steps=100), previous_examples=[example()]))
        model.weights = torch.tensor([0.1, 0.0])  # 100 steps of 1e-3
        penalties.append(ewc.penalty(model, False).item())
    assert penalties == pytest.approx([300 / 2 * 0.25, 1000 / 2 * 1e-14], rel=1e-5, abs=0)


def test_agem_is_plain_until_it_has_a_memory_and_pays_for_its_second_gradient(runs):
    agem, none = runs["agem"], runs["none"]
    assert agem.losses[:10] == none.losses[:10] and agem.adapter != none.adapter
    assert agem.tokens["train"] == none.tokens["train"] and not agem.result["warnings"]
    assert agem.tokens["replay"] == pytest.approx(agem.tokens["train"] * 2 / 3, rel=0.2)


def test_derpps_logit_loss_against_a_value_worked_on_paper():
    derpp, item = DerPlusPlus(), example()
    derpp.stored_logits[item], model = [[2.0, 0.0, -1.0]], SimpleNamespace(logits_from=torch.tensor)
    loss = derpp.logit_loss(model, torch.tensor([[1.0, 0.0, 1.0]]), item)
    assert derpp.strength * loss.item() == pytest.approx(0.5)


def reservoir(capacity, names, random):
    derpp = DerPlusPlus()
    derpp.memory, derpp.task = Memory(1, [stage(capacity), stage()]), SimpleNamespace(random=random)
    for step, name in enumerate(names):
        derpp.offer([example(name=name)], step)
        derpp.store_logits(SimpleNamespace(features=list))
    assert derpp.stored_logits == {item: item for item in derpp.memory}
    return [item.id[0] for item in derpp.memory]


def test_the_reservoir_against_draws_worked_on_paper():
    draws, ranges = iter([0, 3, 1]), []

    def randint(*ends):
        ranges.append(ends)
        return next(draws)

    assert reservoir(2, "abcde", lambda *_: SimpleNamespace(randint=randint)) == ["c", "e"]
    assert ranges == [(0, 2), (0, 3), (0, 4)]


def test_the_reservoir_holds_each_example_equally_often():
    task = stage(1)
    held = Counter(name for seed in range(1000) for name in reservoir(2, "abcde", replace(task, seed=seed).random))
    assert [held[name] / 1000 for name in "abcde"] == pytest.approx([2 / 5] * 5, abs=0.05)


def test_derpp_without_its_terms_is_none_bit_for_bit(runs, study):
    plain = study.run(*ALONE, "method=derpp", "method.strength=0", "method.replay_strength=0")
    assert (plain.losses, plain.adapter) == (runs["none"].losses, runs["none"].adapter)
    assert runs["derpp"].losses[:8] != runs["none"].losses[:8]  # the current task is replayed too
    assert runs["derpp"].tokens["replay"] > 1.8 * runs["derpp"].tokens["train"]


def test_ewc_at_strength_0_is_none_bit_for_bit(runs, study):
    assert study.run(*ALONE, "method=ewc", "method.strength=0").adapter == runs["none"].adapter


def test_derpps_gradient_is_that_of_its_loss_and_its_logits_are_not_refreshed(study, monkeypatch):
    runner = advance_to(runner_for(study, "method=derpp", "memory.fraction=0.125", "lora.dropout=0"), 1)
    learner, memory, stored = runner.learner, list(runner.memory), dict(runner.method.stored_logits)
    assert {features.shape[-1] for features in stored.values()} == {64}  # the model's width, not its vocabulary
    assert len(memory) == 4  # one batch, so both draws are the whole memory

    def logits(batch):
        inputs = [torch.tensor([item.prompt + item.answer]) for item in batch]
        outputs = [learner.adapter.model(input_ids=ids).logits[0] for ids in inputs]
        return torch.cat([rows[len(item.prompt) - 1 : -1] for rows, item in zip(outputs, batch, strict=True)])

    def cross_entropy(batch):
        return torch.nn.functional.cross_entropy(
            logits(batch), torch.tensor([t for item in batch for t in item.answer])
        )

    distance = (logits(memory) - torch.cat([learner.logits_from(stored[item]) for item in memory])).square().mean()
    assert distance > 0.01
    learner.adapter.gradient.zero_()
    (cross_entropy(runner.stage.batch(1)) + 0.3 * distance + 0.5 * cross_entropy(memory)).backward()
    expected, given = learner.adapter.gradient.clone(), []
    monkeypatch.setattr(runner.model, "update", given.append)
    runner.advance()
    torch.testing.assert_close(given[0], expected, atol=1e-4, rtol=1e-4)


def test_oloras_penalty_against_values_worked_on_paper():
    new, old = torch.tensor([[0.5, 1.0, -1.0]], requires_grad=True), torch.tensor([[1.0, 0.0, 2.0]])
    model = SimpleNamespace(layers=lambda: [Layer("q", new, torch.tensor([[3.0], [4.0]]), old, None)])
    olora = OLora()
    olora.task = SimpleNamespace(index=1)
    penalty = olora.penalty(model, replaying=False)
    penalty.backward()
    assert (penalty.item(), new.grad.tolist()) == (0.75, [[-0.5, 0.0, -1.0]])
    olora.norm_strength = 0.1
    assert olora.penalty(model, replaying=False).item() == pytest.approx(0.75 + 0.1 * (1.5 + 5))


def test_oloras_first_task_is_nones_and_without_a_penalty_it_is_inclora(runs, study):
    assert runs["olora"].losses[:8] == runs["none"].losses[:8]
    inclora, weightless = study.sweep("method=inclora,olora", "method.strength=0")
    assert inclora.adapter == weightless.adapter != runs["olora"].adapter


def test_olora_makes_the_new_rows_more_orthogonal_to_the_old(study):
    overlaps = []
    for strength in (0, 0.5):
        runner = advance_to(runner_for(study, "method=olora", f"method.strength={strength}"), 1, "end")
        overlaps.append(sum((layer.frozen_A @ layer.A.T).abs().sum().item() for layer in runner.model.layers()))
    assert overlaps[1] < 0.5 * overlaps[0]


def test_oloras_adapter_is_one_lora_that_gives_the_recorded_predictions_in_plain_peft(study):
    run = study.run(*LEARNS, "method=olora", "method.strength=0.01")
    config = json.loads((run.path / "adapter" / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (3 * 8, 3 * 32)
    rows = run.predictions["after-03/03-mood.jsonl"]
    assert outputs_in_plain_peft(run.path / "adapter", "mood", rows) == [row["output"] for row in rows]
    assert any(row["score"] for row in rows)
