"""A shared first task changes no run, whatever any run says of itself."""

import shutil

import pytest
from helpers import Study, write_plugin

from cl_sweep.methods.olora import OLora

# A class, and whether it can reuse a plain first task.
CASES = {
    "acts late": (
        """class Mine(Method):
    def penalty(self, model, replaying): return model.weights.abs().sum() if model.call.step > 5 else None""",
        False,
    ),
    "other batches": (
        "class Mine(Method):\n    def choose_batch(self, model, step): return self.task.examples[:step]",
        False,
    ),
    "looks at the weights": (
        """class Mine(Method):
    path = 0.0
    def observe(self, model, batch, step):
        super().observe(model, batch, step)
        try: self.path += model.weights.norm().item()
        except BaseException: pass
    def penalty(self, model, replaying): return self.path * model.weights.abs().mean() if self.task.index else None""",
        False,
    ),
    "follows the losses": (
        """class Mine(Method):
    total = 0.0
    def observe(self, model, batch, step): self.total += model.update(model.gradient(batch)).loss
    def penalty(self, model, replaying): return self.total * model.weights.abs().mean() if self.task.index else None""",
        True,
    ),
    "keeps a gradient": (
        """class Mine(Method):
    def observe(self, model, batch, step):
        self.last = model.gradient(batch)
        model.update(self.last)
    def end_task(self, model, task): model.set_weights(model.weights - self.last)""",
        False,
    ),
    "another learning rate": (
        "class Mine(Method):\n    def observe(self, model, batch, step): model.update(model.gradient(batch), lr=0.01)",
        False,
    ),
    "no dropout": (
        """class Mine(Method):
    def observe(self, model, batch, step): model.update(model.gradient(batch, dropout=False))""",
        False,
    ),
    "skips the last step": (
        """class Mine(Method):
    def observe(self, model, batch, step):
        if step < 8: super().observe(model, batch, step)""",
        False,
    ),
    "starts elsewhere": (
        "class Mine(Method):\n    def begin_task(self, model, task): model.set_weights(model.weights + 0.01)",
        False,
    ),
    "edits at the end": (
        "class Mine(Method):\n    def end_task(self, model, task): model.set_weights(-3 * model.weights.flip(0))",
        True,
    ),
    "steps at the end": (
        "class Mine(Method):\n    def end_task(self, model, task): model.update(model.gradient(task.batch(1)))",
        True,
    ),
    "evaluates other weights": (
        "class Mine(Method):\n    def weights_for(self, model, task): return -3 * model.weights.flip(0)",
        True,
    ),
}


@pytest.fixture(scope="module")
def baseline_alone(tmp_path_factory):
    return Study(tmp_path_factory.mktemp("alone")).run("method=baseline")


@pytest.mark.parametrize("case", CASES)
def test_a_plugin_neither_changes_another_run_nor_is_changed_by_it(study, tmp_path, baseline_alone, case):
    code, can_reuse = CASES[case]
    mine = write_plugin(tmp_path, code)
    alone = study.run(*mine, "study=alone")
    assert not (alone.path.parent / ".first_tasks").exists()
    shutil.copytree(baseline_alone.path.parent / ".first_tasks", study.output_dir / "default" / ".first_tasks")
    after = study.run(*mine)
    assert after.essence() == alone.essence()
    assert after.reused == can_reuse


@pytest.mark.parametrize(
    ("first", "is_offered"),
    [
        ("method=olora", True),
        ("method=olora method.norm_strength=0.1", False),
        ("method=derpp", False),
    ],
)
def test_a_built_in_method_offers_its_first_task_only_if_that_was_plain(study, baseline_alone, first, is_offered):
    study.run(*first.split())
    baseline = study.run("method=baseline")
    assert baseline.essence() == baseline_alone.essence() and baseline.reused == is_offered


def edit(model):
    model.weights.data.mul_(1.5)


@pytest.mark.parametrize(
    ("hook", "code"),
    [
        ("begin_task", lambda self, model, task: edit(model)),
        ("begin_task", lambda self, model, task: model.grow()),
        ("observe", lambda self, model, batch, step: model.update(model.gradient(batch).abs_())),
        ("observe", lambda self, model, batch, step: model.update(model.gradient(batch), lr=0.1)),
        ("observe", lambda self, model, batch, step: [model.update(model.gradient(batch)), edit(model)]),
        ("observe", lambda self, model, batch, step: step % 2 and model.update(model.gradient(batch))),
        ("choose_batch", lambda self, model, step: self.task.examples[:2]),
        ("end_task", lambda self, model, task: edit(model)),
        ("weights_for", lambda self, model, task: 2 * model.weights),
    ],
)
def test_a_later_change_to_a_built_in_method_cannot_spoil_the_offer(study, monkeypatch, hook, code):
    monkeypatch.setattr(OLora, hook, code)
    study.run("method=olora", "train.epochs=1")
    assert not (study.output_dir / "default" / ".first_tasks").exists()
