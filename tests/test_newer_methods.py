"""InfLoRA, GainLoRA, TreeLoRA, SD-LoRA, CLoRA, OSFT and SDFT: values worked by hand, and what each does in a run."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from helpers import advance_to, example, runner_for
from models import EOS, learner_for, mixed_batch, model_folder
from torch.testing import assert_close

from cl_sweep.methods import gainlora, inflora, sdft, treelora
from cl_sweep.methods.clora import CLora
from cl_sweep.methods.osft import Osft
from cl_sweep.methods.sdlora import SdLora
from cl_sweep.model.layer import FactoredLayer, Layer

BRIEF = ("train.limit=8", "eval.limit=1", "train.warmup_steps=0", "compute.reuse_first_task=false")


def t(*values):
    return torch.tensor(values, dtype=torch.float32)


def test_inflora_against_values_worked_on_paper():
    moment, basis = t(4, 2, 1).diag(), t([1], [0], [0])
    assert_close((inflora.top_directions(moment, basis, 1) / 3**0.5).abs(), t([0, 0.577350, 0]))
    # The basis holds 16/21 of ‖C‖², and 20/21 with the next vector.
    assert_close(inflora.extended(basis, moment, 0.95).abs(), t([1, 0], [0, 1], [0, 0]))
    assert [inflora.extended(basis, moment, share).shape[1] for share in (0.76, 0.77, 0.96, 1)] == [1, 2, 3, 3]
    assert [inflora.extended(basis[:, :0], moment, share).shape[1] for share in (0.5, 0.95, 0.96)] == [1, 1, 2]


@pytest.mark.parametrize("start", ["svd", "random"])
def test_infloras_a_avoids_old_inputs_and_never_moves(study, start):
    runner = advance_to(runner_for(study, *BRIEF, "method=inflora", f"method.start={start}", "train.weight_decay=1"), 1)
    chosen = [layer.A.detach().clone() for layer in runner.model.layers()]
    for rows, basis in zip(chosen, runner.method.bases, strict=True):
        assert basis.shape[1] > 0 and (rows @ basis).abs().max() < 1e-5
        assert_close(rows.norm(dim=1), torch.full([8], 3**-0.5))
    layers = advance_to(runner, 1, "end").model.layers()
    assert all(layer.A.equal(rows) and layer.B.any() for layer, rows in zip(layers, chosen, strict=True))
    assert runner.learner.adapter.trained_count == sum(layer.B.numel() for layer in layers)
    assert runner.costs["method"].steps == (3 if start == "svd" else 1)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [("qwen3", "lora.targets=all-linear"), ("t5", "seed=1"), ("gpt2", "adapter=full"), ("qwen3", "adapter=dora")],
)
def test_sums_over_inputs_count_each_examples_tokens_once_and_no_padding(architecture, settings):
    batch, folder = mixed_batch(12), model_folder(architecture)
    learner = learner_for(folder, settings, "train.batch_size=11", moved=False)
    alone = learner_for(folder, settings, "compute.path=plain", moved=False)
    expected = dict.fromkeys(alone.adapter.modules, 0)

    def add(module, inputs):
        expected[module] += inputs[0][0].T @ inputs[0][0]

    for module in expected:
        module.register_forward_pre_hook(add)
    for item in batch:
        alone.logits([item])
    for found, wanted in zip(learner.sum_over_inputs(lambda x: x.T @ x, batch), expected.values(), strict=True):
        assert (found - wanted).norm() < 1e-4 * wanted.norm()


def test_gainlora_against_values_worked_on_paper():
    assert_close(gainlora.gate(t([1, 0]), t([3, 4])), t(0.833655))
    assert_close(gainlora.projected(t([1, 0]), t([3, 4]), t([1], [0])), t([1.212678, 4.850713]))


def test_gainlora_trains_the_newest_gate_alone_and_away_from_old_inputs(study):
    runner = advance_to(runner_for(study, *BRIEF, "method=gainlora", "train.weight_decay=1"), 1)
    before = {name: values.detach().clone() for name, values in runner.model.extra_weights.items()}
    assert before["G1"][1].equal(before["G1"][0])
    after, basis = advance_to(runner, 1, "end").model.extra_weights, runner.method.gate_bases[2]
    assert all(after[name][0].equal(before[name][0]) and not after[name][1].equal(before[name][1]) for name in before)
    assert (after["key"][1] @ basis).abs().max() < 1e-4
    assert runner.method.route_examples(runner.model, runner.stage.examples).shape == (8, 2)


def test_treelora_against_values_worked_on_paper():
    a, method = t([1, 2]).requires_grad_(), treelora.TreeLora(strength=0.5)
    method.signatures, method.drawn, method.ramp = [[t([3, 1])]], [0], 0.5
    model = SimpleNamespace(layers=lambda: [Layer("q", a, None, None, None)], loss=t(2)[0])
    (penalty := method.penalty(model, replaying=False)).backward()
    assert_close((penalty, a.grad), (t(-0.5)[0], t([-0.3, -0.1])))
    # The mean of the first layer is 1, so the scores are 4, -2 and 1. The left's second layers score 0.06 and 0.12.
    changes = [[t(4), t(0.2)], [t(-2), t(9)], [t(1), t(0.4)]]
    assert treelora.branches(changes) == [([0, 2], pytest.approx(0.06)), ([1], 1)]


def test_treeloras_first_task_and_clora_without_strength_are_none_bit_for_bit(study):
    none, tree, without = (
        study.run(*BRIEF, *f"method={method}".split()) for method in ("none", "treelora", "clora method.strength=0")
    )
    assert tree.losses[:4] == none.losses[:4] and tree.adapter != none.adapter == without.adapter


def test_sdlora_against_values_worked_on_paper():
    a, b, x = torch.eye(2), t(3, 4).diag(), t([1, 0])

    def added(frozen):
        layer = Layer("q", a, b * (not frozen), a[: 2 * frozen], b[:, : 2 * frozen])
        model = SimpleNamespace(layer=lambda _: layer, scale=4, extra_weights={"magnitudes": t(0.8, 0.8)})
        return 4 * SdLora().route_tokens(model, 0, x)[0, 0] * (x @ a.T @ b.T)[0, 0]

    assert_close([added(frozen=False), added(frozen=True)], [t(2.4)[0], t(0.339411)[0]])


def test_sdlora_keeps_a_pairs_size_when_it_is_frozen_unless_it_restarts(study):
    one_layer = "method=sdlora", "lora.layers=1", "lora.targets=[v_proj]"
    runner = advance_to(runner_for(study, *BRIEF, *one_layer), 1, "start")
    before = runner.learner.logits(runner.stage.examples)
    assert_close(advance_to(runner, 1).learner.logits(runner.stage.examples), before, atol=1e-4, rtol=0)
    runner = advance_to(runner_for(study, *BRIEF, *one_layer, "method.restart=true", "method.magnitude=0.8"), 1)
    assert runner.model.extra_weights["magnitudes"].equal(t(0.8, 0.8, 0.8))


def test_clora_against_values_worked_on_paper():
    a, b, method = t([1, 2]).requires_grad_(), t([3], [4]).requires_grad_(), CLora(strength=1)
    method.spans = [[t([1], [0]), t([0], [1])]]
    (penalty := method.penalty(SimpleNamespace(layers=lambda: [Layer("q", a, b, None, None)]), False)).backward()
    assert_close((penalty, a.grad, b.grad), (t(8.5)[0], t([1, 0]), t([0], [4])))


@pytest.mark.parametrize(("k", "columns"), [(None, [3, 2]), (5, [5, 4])])
def test_cloras_directions_are_orthonormal_and_fit_each_width(k, columns):
    method, layer = CLora(k=k), Layer("v", torch.ones(1, 6), torch.ones(4, 1), None, None)
    method.begin_task(SimpleNamespace(layers=lambda: [layer], device="cpu"), SimpleNamespace(index=0, seed=0))
    assert_close([span.T @ span for span in method.spans[0]], list(map(torch.eye, columns)))


def test_osft_against_values_worked_on_paper():
    u, s, v = (it.requires_grad_() for it in (t([0], [1]), t(1), t([0], [1])))
    FactoredLayer("q", u, s, v, t(3, 0).diag()).W.backward(t([1, 2], [3, 4]))
    method, gradient = Osft(0.5), FactoredLayer("q", u.grad, s.grad, v.grad, None)
    method.tops = [(t([1], [0]), t([1], [0]))]
    method.edit_gradient(SimpleNamespace(factors=lambda _: [gradient]), None)
    assert_close((u.grad, s.grad, v.grad), (t([0], [4]), t(4), t([0], [4])))
    assert [Osft(frozen).trained_rank(100) for frozen in (0, 0.29, 1)] == [100, 71, 1]


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_factors_leave_the_model_as_it_is_and_get_the_gradient_of_the_chain_rule(study, architecture):
    folder = model_folder(architecture)
    runner = runner_for(study, *BRIEF, "method=osft", f"model.path={folder}")
    batch, whole = mixed_batch(3), learner_for(folder, "adapter=full", moved=False)
    learner = advance_to(runner, 0).learner
    assert_close(learner.logits(batch), whole.logits(batch), atol=1e-4, rtol=0)

    of_matrices = [layer.W for layer in whole.adapter.layers(whole.gradient(batch, None)[1])]
    [expected] = torch.autograd.grad([layer.W for layer in runner.model.factors()], learner.weights, of_matrices)
    assert_close(learner.gradient(batch, None)[1], expected, atol=1e-4, rtol=0)
    trained = advance_to(runner, 0, "end").learner.logits(batch)
    assert not torch.allclose(trained[0], whole.logits(batch)[0], atol=1e-3)
    assert_close(advance_to(runner, 1).learner.logits(batch), trained, atol=1e-4, rtol=0)


def test_sdft_against_values_worked_on_paper():
    logits = t([0, 0]).requires_grad_()
    (kl := sdft.divergence(t([0.75, 0.25]).log(), logits)).backward()
    assert_close((kl, logits.grad), (t(0.130812), t([-0.25, 0.25])))


@pytest.mark.parametrize("skipped", [0, 1])
def test_sdfts_loss_is_a_mean_over_answers_and_its_teacher_follows(study, monkeypatch, skipped):
    runner = advance_to(runner_for(study, *BRIEF, "method=sdft", f"method.skipped_tokens={skipped}"), 0)
    learner, batch, start = runner.learner, runner.stage.batch(1), runner.learner.weights.detach().clone()
    written = [replace(item, answer=tuple(range(40, 42 + at))) for at, item in enumerate(batch)]
    monkeypatch.setattr(runner.model, "answered", lambda *_: written)
    shown = [
        replace(own, prompt=2 * (it.prompt + it.answer) + it.prompt) for it, own in zip(batch, written, strict=True)
    ]
    each = [kl[skipped:].mean() for kl in map(sdft.divergence, learner.logits(shown), learner.logits(written))]
    runner.advance()
    assert runner.model.call.batch_loss() == pytest.approx(torch.stack(each).mean().item(), rel=1e-4)
    assert_close(runner.method.teacher, 0.99 * start + 0.01 * learner.weights.detach())


def test_a_base_teacher_stops_at_the_reference_and_a_typed_prompt_is_filled_in(study):
    runner = advance_to(runner_for(study, *BRIEF, "method=sdft"), 0)
    item = runner.stage.examples[0]
    right, wrong = (replace(item, answer=(*words, 7)) for words in (item.answer[:-1], item.answer[1:]))
    logits = runner.method.teacher_logits(runner.model, [item, item], [right, wrong])
    assert [own[-1].softmax(-1)[EOS] > 0.999 for own in logits] == [True, False]
    informed = runner.method.informed(runner.model, replace(item, input="{answer}"), "{instruction}|{input}|{answer}")
    assert runner.learner.text(informed.prompt) == f"{runner.stage.instruction}|{{answer}}|{item.references[0]}"


def test_answered_gives_the_models_own_tokens_with_the_stop_token_if_it_came(study, monkeypatch):
    runner = advance_to(runner_for(study, *BRIEF, "method=sdft"), 0)
    monkeypatch.setattr(runner.learner, "generate_tokens", lambda batch, *_: [[5] * len(it.prompt) for it in batch])
    examples = [example([1] * length, max_new_tokens=3) for length in (1, 3)]
    assert [item.answer for item in runner.model.answered(examples)] == [(5, EOS), (5, 5, 5)]
