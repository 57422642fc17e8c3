"""Each method beside the code that authors.json credits for it, which was run on the same weights and batches."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import example, runner_for

from cl_sweep.methods import Task
from cl_sweep.methods.interface.memory import Memory
from cl_sweep.train.position import Cursor

THEIRS = json.loads(Path(__file__).with_name("authors.json").read_text())
SETTINGS = "lora.r=2 lora.alpha=8 lora.dropout=0 train.lr=0.01 train.lr_schedule=constant train.warmup_steps=0"


def rows(task, count=12, stop=(256,)):
    return [
        example([7, 8, *row[:3]], [row[3], *stop], name=f"{task}-{at}")
        for at, row in enumerate(THEIRS["rows"][task][:count])
    ]


def batch_of(examples, number):
    return [examples[at % len(examples)] for at in range(4 * number, 4 * number + 4)]


def agree(vector, theirs, tolerance=1e-3):
    """They are its norm, and every 123rd entry."""
    norm, entries = theirs[0], torch.tensor(theirs[1:])
    assert vector.norm().item() == pytest.approx(norm, rel=tolerance)
    assert (vector[::123] - entries).norm() < tolerance * entries.norm()


class Trial:
    """A run whose batches, draws from the memory and first weights are given."""

    def __init__(self, study, monkeypatch, settings):
        self.runner = runner_for(study, *SETTINGS.split(), *settings.split())
        self.learner, self.runner.memory.capacity = self.runner.learner, 99
        monkeypatch.setattr(Task, "steps", property(lambda task: self.steps))
        monkeypatch.setattr(Task, "batch", lambda task, step: batch_of(self.examples, step - 1))
        monkeypatch.setattr(Memory, "sample", self.sample)

    @staticmethod
    def sample(memory, step, size=None):
        if size or not memory:
            return memory[:size]
        memory.draws += 1
        return batch_of(memory, memory.draws - 1)

    @property
    def weights(self):
        return self.learner.weights.detach().clone()

    def draw_weights(self, seed, is_new_pair=False):
        weights = torch.tensor(np.random.RandomState(seed).randint(-64, 65, len(self.weights)) / 512).float()
        for layer in self.learner.adapter.layers(weights) if is_new_pair else ():
            layer.B.zero_()
        self.learner.set_weights(weights)

    def begin(self, stage, examples, steps, memory=()):
        self.examples, self.steps, self.runner.memory[:] = examples, steps, memory
        self.runner.cursor = Cursor(stage=stage)
        self.runner.advance()

    def train(self):
        """The last step's loss."""
        events = []
        self.runner.listeners[:] = [events.append]
        while self.runner.cursor.phase == "train":
            self.runner.advance()
        return events[-1]["loss"]

    def end(self):
        self.runner.cursor.phase = "end"
        self.runner.advance()


@pytest.fixture
def trial_of(study, monkeypatch):
    return lambda method, settings="": Trial(study, monkeypatch, f"method={method} {settings}")


@pytest.mark.parametrize(
    ("method", "settings", "case"),
    [
        ("inclora", "", "usual"),
        ("olora", "", "usual"),
        ("olora", "method.strength=5 method.norm_strength=0.1", "with_norm"),
        ("nlora", "lora.targets=[q_proj,o_proj]", "usual"),
    ],
)
def test_growing_adapters_over_three_tasks(trial_of, method, settings, case):
    trial, losses = trial_of(method, settings), []
    for stage in range(3):
        trial.begin(stage, rows(stage, 8), steps=5)
        trial.draw_weights(11 + stage, is_new_pair=True)
        losses.append(trial.train())
        trial.end()
    assert losses == pytest.approx(THEIRS[method][case][0], rel=1e-4)
    agree(trial.weights, THEIRS[method][case][1])


@pytest.mark.parametrize(
    ("method", "settings", "case"),
    [
        ("agem", "method.projects=gradient", "usual"),
        ("derpp", "", "usual"),
        ("mir", "method.candidates=12 method.samples=4 method.trial_lr=0.1", "usual"),
        ("lwf", "", "usual"),
        ("lwf", "method.form=original", "original"),
    ],
)
def test_eight_steps(trial_of, method, settings, case):
    trial = trial_of(method, settings)
    trial.draw_weights(61)
    trial.begin(1, rows(1, stop=()), steps=8, memory=rows(0, stop=()) if method in ("agem", "mir") else ())
    trial.train()
    agree(trial.weights, THEIRS[method][case])


@pytest.mark.parametrize(("method", "steps"), [("recurrent_kif", 20), ("aim_merging", 75)])
@pytest.mark.parametrize(("settings", "case"), [("", "usual"), ("method.memory_weight=1", "whole")])
def test_cycles_of_task_and_memory(trial_of, method, steps, settings, case):
    trial, memory = trial_of(method, f"train.lr=0.003 {settings}"), rows(0, 10)
    trial.draw_weights(51)
    optimizer = trial.learner.new_optimizer()
    for number in range(30):  # until the memory's gradient is short enough to pass the clip
        trial.learner.update(*trial.learner.gradient(batch_of(memory, number), None), optimizer, 0.01)
    start = trial.weights
    trial.begin(1, rows(1), steps, memory)
    trial.train()
    # Over AIMMerging's 145 updates, rounding alone makes 0.1%. The memory's weight makes 6%.
    agree(trial.weights - start, THEIRS[method][case], tolerance=1e-2 if method == "aim_merging" else 1e-3)


def test_tasl_over_three_tasks(trial_of):
    trial = trial_of("tasl")
    trial.draw_weights(41)
    for stage in range(3):
        trial.begin(stage, rows(stage, 8), steps=16)
        trial.train()
        trial.end()
    assert trial.runner.method.past.tolist() == pytest.approx(THEIRS["tasl"]["past"], abs=1e-4)
    agree(trial.weights, THEIRS["tasl"]["usual"])


@pytest.mark.parametrize("method", ["magmax", "task_arithmetic"])
def test_the_logits_of_a_merge_of_three_tasks(trial_of, method):
    trial = trial_of(method)
    for stage in range(3):
        trial.begin(stage, rows(stage), steps=1)
        trial.draw_weights(31 + stage)
        trial.end()
    with trial.learner.adapter.using(trial.runner.weights_to_evaluate()):
        [logits] = trial.learner.logits(rows(0, 1))
    assert logits[0, ::32].tolist() == pytest.approx(THEIRS[method]["usual"], abs=1e-4)


def test_migus_masked_gradient(trial_of, monkeypatch):
    prompts = [46], [1, 87, 72, 50], [58, 94, 55, 55, 57, 36, 50], [38, 52]
    batch = [example([7, 8, *prompt], [label, 256]) for prompt, label in zip(prompts, (41, 41, 40, 40), strict=True)]
    trial, given = trial_of("migu"), []
    trial.draw_weights(21)
    trial.begin(1, batch, steps=1)
    monkeypatch.setattr(
        trial.learner, "_step", lambda gradient, *others: given.append(gradient) or gradient.norm().double()
    )
    trial.train()
    agree(given[0], THEIRS["migu"]["usual"])


def test_ewcs_squared_gradients(trial_of):
    trial = trial_of("ewc", "method.strength=1")
    trial.draw_weights(61)
    trial.runner.stages[1] = replace(trial.runner.stages[1], previous_examples=rows(0, stop=()))
    trial.begin(1, rows(1), steps=1)
    agree(trial.runner.method.parabola["fisher"], THEIRS["ewc"]["usual"])
