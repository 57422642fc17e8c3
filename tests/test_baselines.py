"""The methods that a reviewer asks for: the worked numbers and limiting cases of their definitions."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import Study, advance_to, example, refusal, runner_for, stage
from hypothesis import given
from hypothesis import strategies as st

from cl_sweep.data.tasks import TextExample, TextTask
from cl_sweep.methods import sapt, ssr
from cl_sweep.methods.aim_merging import AimMerging, next_length
from cl_sweep.methods.interface.memory import Memory
from cl_sweep.methods.lwf import Lwf
from cl_sweep.methods.magmax import MagMax, as_pair
from cl_sweep.methods.migu import Migu
from cl_sweep.methods.mir import Mir
from cl_sweep.methods.moelora import MoeLora
from cl_sweep.methods.nlora import NLora
from cl_sweep.methods.recurrent_kif import Importance, RecurrentKif, above_quantile
from cl_sweep.methods.sure import Sure
from cl_sweep.methods.tasl import Tasl, scaled
from cl_sweep.metrics import backward_transfer, overall_performance
from cl_sweep.model.layer import Layer
from cl_sweep.model.lora import Factor, gated

ALONE = ("compute.reuse_first_task=false", "memory.fraction=0.3")
STEPS = 8  # of a task
UNFINISHED = "method.keep_unfinished=true"  # the tiny model follows no pattern


def t(*values):
    return torch.tensor(values, dtype=torch.float32)


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    study, made = Study(tmp_path_factory.mktemp("baselines")), {}

    def run(text):
        if text not in made:
            made[text] = study.run(*ALONE, *f"method={text}".split(), f"study={len(made)}")
        return made[text]

    return run


class Weights:
    """A model of a few weights, whose updates are given."""

    def __init__(self, weights, moves=(), losses=None):
        self.weights, self.moves, self.losses = weights, iter(moves), losses
        self.log = self.gradient = lambda *_, **__: 0

    def update(self, gradient):
        self.weights = self.weights + next(self.moves)

    def set_weights(self, weights):
        self.weights = weights


@pytest.mark.parametrize(
    ("limit", "host"),
    [
        ("nlora method.strength=0", "inclora"),
        ("lwf method.strength=0", "none"),
        ("migu method.strength=0", "none"),
        (f"ssr {UNFINISHED} method.budget=0", "none"),
    ],
)
def test_without_its_term_a_method_is_its_host_bit_for_bit(run_of, limit, host):
    assert (run_of(limit).losses, run_of(limit).adapter) == (run_of(host).losses, run_of(host).adapter)
    assert run_of(limit.rpartition(" ")[0]).adapter != run_of(host).adapter


@pytest.mark.parametrize(
    "method",
    ["inclora", "lwf", "migu", "recurrent_kif", "tasl", "aim_merging", "mir", f"ssr {UNFINISHED}"],
)
def test_the_first_task_is_nones_bit_for_bit_and_the_rest_is_not(run_of, method):
    run, none = run_of(f"{method} train.epochs=5"), run_of("none train.epochs=5")
    assert run.steps[:20] == none.steps[:20] and run.adapter != none.adapter
    assert run.predictions["after-01/01-animal.jsonl"] == none.predictions["after-01/01-animal.jsonl"]
    assert not run.result["warnings"]


@pytest.mark.parametrize("method", ["aim_merging", "recurrent_kif"])
def test_a_task_that_is_too_short_for_a_cycle_is_named(study, method):
    run = study.run(f"method={method}", "train.epochs=1", "+stream.epochs.mood=5")
    [warning] = run.result["warnings"]
    assert warning.startswith("place ") and "nothing in it" in warning


def test_incloras_pairs_add_up_at_the_scale_of_one():
    a, b = Factor(torch.nn.Parameter(t([1.0])), 0), Factor(torch.nn.Parameter(t([-0.25])), 1)
    a.frozen, b.frozen = t([1.0]), t([0.5])
    assert 4 * b(a(t([1.0]))).item() == 1


def test_a_grown_adapter_keeps_the_scale_of_one_pair(study):
    runner = advance_to(runner_for(study, "method=inclora"), 2, "end")
    module, layer, x = runner.learner.adapter.modules[0], runner.model.layers()[0], torch.ones(1, 64)
    expected = 32 / 8 * x @ (layer.frozen_B @ layer.frozen_A + layer.B @ layer.A).T
    torch.testing.assert_close(module(x) - module.base_layer(x), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("product", "expected"), [("paper", 4.8), ("code", 0.4)])
def test_nlora_against_values_worked_on_paper(product, expected):
    model = SimpleNamespace(layers=lambda: [Layer("q", t([1, -2]), t([3], [1]), None, None)])
    assert NLora(0.4, product).penalty(model, False).item() == pytest.approx(expected)


def test_nloras_penalty_is_0_at_a_tasks_first_step(study):
    runner = advance_to(runner_for(study, "method=nlora"), 1)
    assert runner.method.penalty(runner.model, False).item() == 0


@pytest.mark.parametrize(("b", "expected"), [(t([3]), 0.4 * 3), (t([3], [1], [7]), 0.4 * 1)])
def test_nlora_pads_the_narrower_side_of_a_layer_with_zeros(b, expected):
    model = SimpleNamespace(layers=lambda: [Layer("v", t([1, -2]), b, None, None)])
    assert NLora().penalty(model, False).item() == pytest.approx(expected)


def test_per_task_forgets_nothing_and_is_the_same_in_every_order(run_of):
    runs = [
        run_of(f"per_task order={order} train.lr=0.05 train.epochs=6 lora.targets=[v_proj,down_proj]")
        for order in (1, 2)
    ]
    final = [dict(zip(run.result["tasks"], run.result["scores"][-1], strict=True)) for run in runs]
    assert final[0] == final[1] and any(final[0].values())
    assert [run.result["bwt"] for run in runs] == [0, 0]
    first, second = (next(run.path.glob("adapter/*-place/*.safetensors")).read_bytes() for run in runs)
    assert first == second
    scores = [[60, None, None], [60, 72, None], [60, 72, 85]]
    assert (overall_performance(scores), backward_transfer(scores)) == (pytest.approx(72.33, abs=0.005), 0)


def test_moelora_against_a_value_worked_on_paper():
    model = SimpleNamespace(extra_weights={"router 0": t([math.log(3)], [0])})
    assert gated(t([4, 8]), MoeLora(2).route_tokens(model, 0, t([1]))).sum().item() == pytest.approx(5)


def test_one_expert_is_none(run_of):
    assert run_of("moelora method.experts=1").losses == pytest.approx(run_of("none").losses, abs=1e-4)
    assert run_of("moelora").losses != pytest.approx(run_of("none").losses, abs=1e-2)


def test_a_router_of_zeros_divides_plain_lora_by_the_number_of_experts(study):
    runner = advance_to(runner_for(study, "method=moelora"), 0, "end")
    module, layer, x = runner.learner.adapter.modules[0], runner.model.layers()[0], torch.ones(1, 64)
    runner.model.extra_weights["router 0"].data.zero_()
    torch.testing.assert_close(module(x) - module.base_layer(x), 4 * x @ (layer.B @ layer.A).T / 4, atol=1e-5, rtol=0)


def test_experts_have_to_divide_the_rank(study, capsys):
    assert "does not divide lora.r=8" in refusal(capsys, study.arguments("method=moelora", "method.experts=3"))


def test_sapt_against_values_worked_on_paper():
    # The query is the layer norm's bias, and the scaled scores are ln 3 and 0.
    own = {"down": t([0]), "up": t([0]), "gain": t(1), "bias": t(1), "keys": t([math.log(3)], [0], [9])}
    model = SimpleNamespace(extra_weights=own, width=1, layers=lambda: [Layer("q", t([1]), None, t([1]), None)])
    weights = sapt.log_attention(model, t([1])).exp()
    assert weights.tolist() == [pytest.approx([0.75, 0.25])] and gated(
        t([4, 8]), weights
    ).sum().item() == pytest.approx(5)
    assert 0.1 * sapt.divergence(t(1), t([0.5, 0.5]).log()).item() == pytest.approx(0.0693, abs=1e-4)


def test_sapt_has_weight_1_in_its_first_task_freezes_old_keys_and_rehearses_no_answer(study, run_of):
    assert run_of("sapt").losses[:STEPS] == pytest.approx(run_of("none").losses[:STEPS], abs=1e-4)
    assert run_of("sapt").tokens["replay"] == 0 < run_of("sapt").tokens["method"]
    runner = advance_to(runner_for(study, "method=sapt", "memory.fraction=0.3"), 1)
    assert runner.method.targets["animal"].tolist() == [1]
    assert runner.memory and not {item.input for item in runner.memory} & {
        item.input for item in runner.stages[0].examples
    }
    before = {name: values.detach().clone() for name, values in runner.model.extra_weights.items()}
    after = advance_to(runner, 1, "end").model.extra_weights
    assert (after["keys"] != before["keys"]).any(1).tolist() == [False, True, False]
    assert not after["down"].equal(before["down"])


def test_sapts_penalty_routes_old_inputs_to_their_pair(study):
    shares = []
    for strength in (0, 10):
        runner = advance_to(
            runner_for(study, "method=sapt", f"method.strength={strength}", "memory.fraction=0.3"), 1, "end"
        )
        shares.append(runner.method.route_examples(runner.model, runner.memory)[:, 0].mean().item())
    assert shares[1] > max(shares[0], 0.9)


def test_lwf_against_values_worked_on_paper():
    teacher, student = t([math.log(9), 0]), t([0, 0])
    assert Lwf(1).combine(t(7), teacher, student).item() == pytest.approx(0.523248, abs=1e-6)
    assert Lwf(0.5).combine(t(7), teacher, student).item() == pytest.approx(3.5 + 0.523248 / 2, abs=1e-6)
    assert Lwf(1, form="original").combine(t(7), teacher, student).item() == pytest.approx(7.130812, abs=1e-6)


def test_without_dropout_lwfs_distillation_is_0_at_a_tasks_first_step(run_of):
    lwf, none = run_of("lwf method.form=original lora.dropout=0"), run_of("none lora.dropout=0")
    assert lwf.losses[STEPS] == pytest.approx(none.losses[STEPS], abs=1e-5)
    assert lwf.losses[STEPS + 2] > none.losses[STEPS + 2]


@pytest.mark.parametrize(("rule", "kept"), [("paper", [0, 1, 0, 1]), ("code", [0, 1, 0, 0])])
def test_migu_against_values_worked_on_paper(rule, kept):
    migu = Migu(0.7, rule)
    assert migu.kept_rows(t(1, 4, 2, 3)).tolist() == kept
    assert migu.kept_rows(t(5, 1, 7, 3, 8, 2, 6, 4)).tolist() == [0, 0, 1, 0, 1, 0, 1, 0]


def test_migu_masks_the_rows_of_both_matrices(study, monkeypatch):
    runner, given = advance_to(runner_for(study, "method=migu", "method.rule=paper"), 1), []
    monkeypatch.setattr(
        runner.learner, "_step", lambda gradient, *others: given.append(gradient) or gradient.norm().double()
    )
    runner.advance()
    rows = [(len(unit), unit.any(1).sum().item()) for unit in runner.model.tensors(given[0])]
    assert rows == [(8, 3), (64, 20), (8, 3), (32, 10)] * 2


def test_mir_against_values_worked_on_paper():
    class Parabola(Weights):
        def using(self, weights):
            self.inside = weights
            return self

        def __enter__(self):
            self.weights, self.inside = self.inside, self.weights

        def __exit__(self, *_):
            self.weights = self.inside

    model = Parabola(t(0))
    model.losses = lambda targets: (model.weights - t(*targets)) ** 2 / 2
    assert Mir(trial_lr=0.5).interference(model, [-1, 0, 1], gradient=t(0 - 2)).tolist() == [1.5, 0.5, -0.5]
    by_length = Mir()
    by_length.last_length = 1.0
    assert by_length.interference(model, [-1, 0, 1], gradient=t(-7)).tolist() == [1.5, 0.5, -0.5]


def test_mir_replays_the_examples_that_a_trial_step_hurts_most_and_undoes_that_step(study, monkeypatch):
    runner = advance_to(runner_for(study, "method=mir", "method.samples=2", "memory.fraction=0.5"), 1)
    model, batches, before = runner.model, [], runner.model.weights.detach().clone()
    gradient = model.gradient
    monkeypatch.setattr(model, "gradient", lambda batch: batches.append(batch) or gradient(batch))
    runner.advance()  # at a learning rate of 0
    assert model.weights.equal(before)
    with runner.calling("train", 1) as call:
        call.batch = batches[0]
        rises = runner.method.interference(model, runner.memory, gradient(batches[0]))
    assert set(batches[1]) == {runner.memory[row] for row in rises.topk(2).indices}


def test_mir_with_as_many_candidates_as_samples_is_random_replay(run_of):
    run = run_of("mir method.candidates=2 method.samples=2")
    assert run.tokens["method"] == 0 < run.tokens["replay"]


def test_sure_against_values_worked_on_paper():
    sure = Sure()
    sure.task = stage(steps=1250)  # as long as the paper's decay needs
    sure.slow = t(0)
    for _ in range(200):
        sure.after_update(Weights(t(1)), None, 1, False)
    assert sure.slow.item() == pytest.approx(0.633042, abs=1e-5)

    first, second = (replace(stage(4, name=name), earlier=earlier) for name, earlier in [("a", ()), ("b", ("a",))])
    first = replace(first, examples=[example(name=str(at), task="a") for at in range(4)])
    sure.memory = Memory(0.25, [first, second, stage()])
    model = SimpleNamespace(losses=lambda _: t(0.2, 1.5, 0.9, 1.1))
    sure.memory += sure.remember(model, first)
    assert [item.id for item in sure.memory] == ["1", "3"]
    joining = sure.remember(model, second)
    assert [item.id for item in (*sure.memory, *joining)] == ["1", "new1"]


@pytest.mark.parametrize(("steps", "decay", "weight"), [(40, None, 0.1), (3, None, 1), (40, 0.995, 0.005)])
def test_sures_average_spans_a_quarter_of_a_short_task(steps, decay, weight):
    sure = Sure(decay)
    sure.task, sure.slow = stage(steps), t(0)
    sure.after_update(Weights(t(1)), None, 1, False)
    assert sure.slow.item() == pytest.approx(weight)


def test_sures_slow_adapter_is_evaluated_and_never_feeds_back(run_of):
    fast, slow = run_of("sure method.decay=0"), run_of("sure")
    assert fast.losses == slow.losses and fast.adapter != slow.adapter
    assert fast.predictions["after-01/01-animal.jsonl"] == run_of("none").predictions["after-01/01-animal.jsonl"]
    assert slow.tokens["replay"] == pytest.approx(slow.tokens["train"] * 2 / 3 / 4, rel=0.15)


def test_ssr_against_values_worked_on_paper():
    assert ssr.shares([50, 30, 20], 10) == [5, 3, 2] and sum(ssr.shares([7, 7, 7], 10)) == 9
    angles = np.array([0.0, 0.1, 0.2, 0.01, 0.19, 0.12, 2.0, 2.1, 2.2])
    vectors = np.stack([np.cos(angles), np.sin(angles)], axis=1) * np.arange(1, 10)[:, None]
    assert sorted(ssr.Ssr(clusters=2).most_typical(vectors, 3, stage())) == [1, 5, 7]


def test_ssr_keeps_the_backbones_inputs_with_the_adapters_answers_and_replays_each_once_an_epoch(study):
    runner = advance_to(runner_for(study, "method=ssr", UNFINISHED, "memory.fraction=0.3"), 0, "score")
    memory = list(runner.memory)
    assert memory and [item.references[0] for item in memory] == runner.learner.generate(memory)
    other = advance_to(runner_for(study, "method=ssr", UNFINISHED, "memory.fraction=0.3", "train.lr=0.05"), 0, "score")
    assert [item.input for item in other.memory] == [item.input for item in memory]
    assert advance_to(runner, 1, "end").costs["replay"].tokens == 2 * sum(item.length for item in memory)


def test_ssr_keeps_only_whole_inputs_and_says_so_if_there_are_none(run_of):
    texts = ["A cat.\nOutput: yes\n\nInput: more", "Output: yes", "A cat and", "A\nInput: b\nOutput: c"]
    assert list(map(ssr.Ssr().input_in, texts)) == ["A cat.", "", "", ""]
    on_one_line = ["A cat. Output: yes Input: more", "Output: yes", "Input: A cat", "A Input: b Output: c"]
    assert list(map(ssr.input_in_an_answer, on_one_line)) == ["A cat.", "", "A cat", ""]
    assert "The memory is empty as place begins" in run_of("ssr").result["warnings"][0]


def test_a_generator_sees_both_ends_of_a_long_input_and_a_rows_own_instruction(study):
    assert [replace(example(), input="abcdefg").short_input(size) for size in (5, 7, 9)] == [
        "abcfg",
        "abcdefg",
        "abcdefg",
    ]
    encoder = runner_for(study).model._encoder
    task = encoder.encode_task(TextTask("t", "Do.", "rouge_l", (), train=(TextExample("e", "x", ("y",), "Say"),)))
    assert task.encode(task.train[0].input, "y").prompt == task.train[0].prompt


def test_magmax_against_values_worked_on_paper():
    first, second = t(0.2, -0.5, 0.3), t(-0.4, 0.1, -0.3)
    assert (0.5 * MagMax().combine(first, second, 2)).tolist() == pytest.approx([-0.2, -0.25, -0.15])
    assert MagMax(rule="mean").combine(first, second, 2).tolist() == pytest.approx([-0.1, -0.2, 0])
    for update in (t([1, 2, 3], [4, 5, 6]), t([1, 2], [3, 4], [5, 6])):
        a, b = as_pair(update)
        assert (b @ a).equal(update)


@pytest.mark.parametrize("merge", ["dense", "factors"])
def test_magmax_trains_as_none_and_one_task_at_strength_1_is_none(study, run_of, merge):
    assert run_of(f"magmax method.merge={merge}").losses == run_of("none").losses
    runner = advance_to(runner_for(study, "method=magmax", "method.strength=1", f"method.merge={merge}"), 0, "score")
    batch = runner.stage.examples[:3]
    trained = runner.learner.logits(batch)
    with runner.learner.adapter.using(runner.weights_to_evaluate()):
        torch.testing.assert_close(runner.learner.logits(batch), trained, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("fusion", "expected"), [("code", [1, -0.5, 0.1, 0.25]), ("paper", [1, -0.5, 0.5, 0])])
def test_recurrent_kif_against_values_worked_on_paper(fusion, expected):
    change = RecurrentKif(fusion=fusion).fuse(torch.ones(4), -0.5 * torch.ones(4), t(1, 0, 1, 0) > 0, t(0, 1, 1, 0) > 0)
    assert change.tolist() == pytest.approx(expected)
    importance = Importance(0.85)
    importance.add(t(-4), t(0.5))
    found = [value.item() for value in (importance.mean, importance.deviation, importance.scores())]
    assert found == pytest.approx([0.3, 0.255, 0.0765])


@given(st.lists(st.integers(0, 30), min_size=1, max_size=40))
def test_marking_is_being_strictly_above_the_interpolated_quantile(values):
    assert above_quantile(t(*values), 0.8).tolist() == (np.array(values) > np.quantile(values, 0.8) + 1e-9).tolist()


def test_recurrent_kif_adds_half_as_many_steps_again(run_of):
    run = run_of("recurrent_kif")
    assert run.tokens["replay"] == pytest.approx(run.tokens["train"] * 2 / 3 / 2, rel=0.15)


def test_tasl_against_values_worked_on_paper():
    past, present = t(9, 8, 0, 1, 2, 3, 4, 5, 6, 7), t(9, 0, 8, 1, 2, 3, 4, 5, 6, 7)
    assert above_quantile(past, 0.8).sum() == 2
    merged = [share * 1 + (1 - share) * 2 for share in Tasl().old_shares(past, present)]
    assert merged == pytest.approx([1.3, 1, 2, *[1.5] * 7])
    assert scaled(t(2, 4, 3)).tolist() == [0, 1, 0.5] and scaled(t(3, 3)).tolist() == [0, 0]


def test_tasl_merges_whole_matrices_before_they_are_evaluated(study):
    runner = advance_to(runner_for(study, "method=tasl"), 1, "end")
    old, new = (runner.model.tensors(vector.detach().clone()) for vector in (runner.method.old, runner.model.weights))
    runner.advance()
    shares = []
    for before, after, merged in zip(old, new, runner.model.tensors(runner.weights_to_evaluate()[0]), strict=True):
        shares += [share for share in (0, 0.5, 0.7, 1) if torch.allclose(merged, after.lerp(before, share))]
    assert len(shares) == 8 and 4 <= shares.count(0.5) <= 6


def test_aim_merging_against_values_worked_on_paper():
    aim = AimMerging()
    aim.memory = Memory(1, [stage(), stage()])
    aim.memory.append(example())
    model = Weights(t(0), [1 / 16] * 16 + [-0.5 / 8] * 8, losses=lambda _: t(2))
    aim.begin_task(model, None)
    for step in range(1, 17):
        assert aim.merges == 0
        aim.observe(model, [], step)
    assert (aim.merges, model.weights.item(), aim.pace) == (1, pytest.approx(0.4), pytest.approx(1 / 8))
    assert [next_length(*case) for case in [(8, 2), (8, 0.5), (64, 0.5), (128, 1.5), (2, 9)]] == [4, 24, 128, 42, 2]


@pytest.mark.parametrize(("losses", "due_at"), [([1] * 6 + [2], None), ([1] * 6 + [2, 1], 8), ([1] * 9 + [2], 10)])
def test_a_rise_of_the_memorys_loss_brings_a_merge_forward(losses, due_at):
    aim = AimMerging()
    aim.begin_task(Weights(t(0)), None)
    assert [step for step, loss in enumerate(losses, 1) if aim.is_due(loss)] == ([due_at] if due_at else [])
