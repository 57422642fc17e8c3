"""Memory, probes, batches, timing controls and penalties, without a model."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from helpers import clock_settings, example, stage
from hypothesis import given
from hypothesis import strategies as st

from cl_sweep.data.batches import count_steps, nth_batch, scoring_batches
from cl_sweep.methods.ewc import Ewc
from cl_sweep.methods.forever import Forever
from cl_sweep.methods.interface.memory import Memory, memory_size
from cl_sweep.methods.mix import mixed_in
from cl_sweep.replay import LastStep, RandomSteps, StepLadder, UniformSteps
from cl_sweep.replay.probes import draw_probes
from cl_sweep.replay.schedule import Step

CONTROLS = [
    UniformSteps,
    RandomSteps,
    LastStep,
    lambda: StepLadder(24, "doubling"),
    lambda: StepLadder(24, [1, 3]),
]


def task_of(references, labelled=True):
    train = tuple(example(name=str(at), reference=reference) for at, reference in enumerate(references))
    return replace(stage(), examples=train, labels=tuple(sorted(set(references))) if labelled else ())


def sample_memory(task, fraction, seed):
    return Memory(fraction, [task]).balanced_sample(replace(task, seed=seed))


def timetable(schedule, stage):
    schedule.start_task(stage)
    return [at for at in range(1, stage.steps + 1) for _ in range(schedule.after_step(Step(at, 0, 0), None).passes)]


@pytest.mark.parametrize(("examples", "size"), [(1000, 20), (350, 7), (126, 3), (1, 1)])
def test_memory_is_the_ceiling_of_2_percent(examples, size):
    assert memory_size(examples, 0.02) == size


def test_memory_is_seeded_and_spread_over_labels():
    task = task_of(["common"] * 970 + ["rare"] * 27 + ["rarest"] * 3)
    memory = sample_memory(task, 0.02, seed=1)
    assert sorted(Counter(item.references[0] for item in memory).values()) == [3, 8, 9]
    assert memory == sample_memory(task, 0.02, seed=1) != sample_memory(task, 0.02, seed=2)


def test_free_text_keeps_2_percent_however_many_distinct_answers():
    assert len(set(sample_memory(task_of([str(at) for at in range(1000)], labelled=False), 0.02, 0))) == 20


def test_probes_are_totals_spread_over_old_tasks():
    pools = [example(name=f"{name}{at}", task=name) for name in "abc" for at in range(20)]
    probes = draw_probes(pools, 8, 0, "next")
    assert sorted(Counter(probe.id[0] for probe in probes).values()) == [2, 3, 3]
    assert sorted(Counter(probe.id[0] for probe in probes[:6]).values()) == [2, 2, 2]
    assert probes != draw_probes(pools, 8, 0, "later")
    assert len(draw_probes(pools[:3], 8, 0, "next")) == 3


def test_a_memory_of_20_is_a_pass_of_40_examples_in_6_steps():
    memory = stage(memory=20).memory
    batches = [nth_batch(memory, 8, at, 0) for at in range(count_steps(20, 8, epochs=2))]
    assert [len(batch) for batch in batches] == [8, 8, 4, 8, 8, 4]
    assert Counter(item for batch in batches for item in batch) == dict.fromkeys(memory, 2)
    assert batches[:3] != batches[3:]


@given(st.lists(st.integers(1, 80), min_size=1, max_size=40), st.integers(1, 300))
def test_scoring_batches_hold_each_row_once_within_the_budget(lengths, budget):
    batches = scoring_batches([example(prompt=[1] * length) for length in lengths], budget)
    assert sorted(row for batch in batches for row in batch) == list(range(len(lengths)))
    assert all(len(batch) == 1 or len(batch) * (max(lengths[row] for row in batch) + 6) <= budget for batch in batches)


def test_the_controls_steps():
    assert timetable(UniformSteps(), stage(100, budget=4)) == [20, 40, 60, 80]
    assert timetable(LastStep(), stage(100, budget=2)) == [100, 100]
    assert timetable(StepLadder(24, "doubling"), stage(200)) == [24, 48, 96, 192]
    assert timetable(StepLadder(24, "doubling"), stage(160, budget=4)) == [10, 20, 40, 80]
    draws = [timetable(RandomSteps(), stage(100, budget=4, seed=seed)) for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]


@given(st.sampled_from(CONTROLS), st.integers(1, 60), st.integers(0, 80))
def test_a_control_spends_exactly_its_budget(control, steps, budget):
    assert len(timetable(control(), stage(steps, budget=budget))) == budget


def test_mixed_batches_take_their_share_evenly_from_the_memory():
    task = stage(10, memory=5, batch_size=8)
    replayed = [mixed_in(task.memory, 0.2, task, step) for step in range(1, 11)]
    assert {len(part) for part in replayed} == {2}
    assert Counter(item for part in replayed for item in part) == dict.fromkeys(task.memory, 4)


@pytest.mark.parametrize("share", [0.01, 0.1, 0.25, 0.9])
def test_any_share_comes_out_right_over_a_task(share):
    task = stage(200, memory=5, batch_size=8)
    replayed = sum(len(mixed_in(task.memory, share, task, step)) for step in range(1, 201))
    assert replayed / (replayed + 1600) == pytest.approx(share, abs=1e-3)


def test_ewc_against_a_sum_worked_on_paper():
    ewc, weights = Ewc(strength=10, samples=1), torch.tensor([2.0, 1.0, 5.0], requires_grad=True)
    assert ewc.penalty(SimpleNamespace(weights=weights), False) is None
    ewc.add_task(torch.tensor([1.0, 2.0, 0.0]), torch.tensor([0.0, 0.0, 0.0]))
    ewc.add_task(torch.tensor([3.0, 0.0, 0.0]), torch.tensor([1.0, 4.0, 9.0]))
    loss = ewc.penalty(SimpleNamespace(weights=weights), False)
    loss.backward()
    assert loss.item() == pytest.approx(10 / 2 * ((1 * 2**2 + 2 * 1**2) + 3 * 1**2))
    assert weights.grad.tolist() == pytest.approx([10 * (1 * 2 + 3 * 1), 10 * 2 * 1, 0])


@pytest.mark.parametrize(("later", "pace"), [([], 1), ([4], 1.05), ([4, 4], 1.0975), ([0] * 99, 0.5), ([999], 3)])
def test_forever_against_values_worked_on_paper(later, pace):
    forever, model = Forever(clock_settings()), SimpleNamespace(weights=torch.tensor([1.0, 1.0]), gradient=list)
    forever.begin_task(model, stage())
    for at, l2 in enumerate([1, 3] * 12 + later, 1):
        model.update = lambda gradient, at=at, l2=l2: Step(at, 0, l2)
        forever.observe(model, [], at)
    model.weights = torch.tensor([4.0, 5.0])
    assert forever.penalty(model, replaying=True).item() == pytest.approx(1e-3 * pace * 25)
    assert forever.penalty(model, replaying=False) is None
