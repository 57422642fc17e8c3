"""`cl-sweep check`, on every method's file and on methods that are at fault."""

import pytest
from helpers import Finished, options_in, write_plugin
from interruptions import stopping_at

from cl_sweep.cli import main

BRIEF = (
    "data.max_input_tokens=12",
    "eval.limit=3",
    "compute.score_tokens=120",
    "train.epochs=1",
    "memory.fraction=0.4",
)
SHORT = ("data.max_input_tokens=8", "eval.limit=1", "data.holdout=8", "memory.fraction=0.2", "probe.count=2")
SHORT += ("train.limit=8", "train.batch_size=2", "eval.matrix=ends")


def test_a_sound_method_passes(capsys):
    code = main(["check", "method=olora", "schedule=baseline", *BRIEF])
    output = capsys.readouterr().out
    assert (code, output.count("\n  ok  ")) == (0, 4), output
    assert "a task's start, training, a replay pass, a task's end, evaluation" in output


@pytest.mark.parametrize("method", sorted(options_in("method")))
def test_every_method_resumes_exactly_and_is_the_same_on_a_shared_first_task(study, monkeypatch, method):
    """What `check` tests, with one stop and no new process."""
    generating = ["method.input_characters=40"] if method in ("ssr", "sapt") else []
    arguments = *SHORT, f"method={method}", *generating
    whole = Finished(study.run(*arguments).path.rename(study.output_dir.parent / "whole"))
    with stopping_at(monkeypatch, stage=1, step=5):
        assert study.main(*arguments) == (0 if method == "joint" else 143)
    assert study.main(*arguments) == 0 and study.finished()[0].essence() == whole.essence()


FAULTS = {
    "a misspelt hook": ("class Mine(Method):\n    def end_tsak(self, model, task): pass", "Did you mean 'end_task'"),
    "unseeded": (
        """class Mine(Method):
    def penalty(self, model, replaying):
        return torch.rand(()) * model.weights.sum() if self.task.index else None""",
        "is not deterministic: in a second run, step 1 of place is the first to differ: its loss is",
    ),
    "depends on the process": (
        """import os
class Mine(Method):
    def observe(self, model, batch, step):
        model.update(model.gradient(batch), lr=os.getpid() * 1e-9 if step == 3 else None)""",
        "in a new process, step 3 of animal is the first to differ: its l2 is",
    ),
    "state in a module": (
        """KEPT = {}
class Mine(Method):
    def begin_task(self, model, task): KEPT["strength"] = task.index
    def penalty(self, model, replaying):
        return model.weights.abs().sum() if KEPT.get("strength") else None""",
        "does not resume exactly, step 1 of place is the first to differ",
    ),
    "sees the weights behind torch's back": (
        """VIEWS = {}
class Mine(Method):
    total = 0.0
    def begin_task(self, model, task): VIEWS[0] = model.weights.detach().numpy()
    def observe(self, model, batch, step):
        model.update(model.gradient(batch))
        self.total += float(abs(VIEWS[0]).mean())
    def penalty(self, model, replaying): return self.total * model.weights.abs().sum() if self.task.index else None""",
        "changes with a shared first task, step 1 of place is the first to differ",
    ),
    "crashes": (
        "class Mine(Method):\n    def end_task(self, model, task): 1 / task.index",
        "ZeroDivisionError: division by zero.\n          {folder}/conf/my_method.py, line 6",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_with_its_first_step(tmp_path, capsys, monkeypatch, fault):
    monkeypatch.chdir(tmp_path)
    code, words = FAULTS[fault]
    assert main(["check", *map(str, write_plugin(tmp_path, code)), *BRIEF]) == 1
    assert words.format(folder=tmp_path) in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["conf"]
