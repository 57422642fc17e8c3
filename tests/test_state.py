"""Whatever a method or a plug-in keeps comes back when its run is resumed."""

import os

import pytest
from helpers import refusal, runner_for, write_plugin
from interruptions import run_in_pieces

from cl_sweep.errors import UserError

KEEPS_EVERYTHING = """
    import collections, random
    import numpy as np
    from cl_sweep.methods.ewc import Ewc

    @dataclass
    class Tally:
        total: float = 0.0

    @dataclass
    class Mine(Method):
        def __post_init__(self):
            self.scale = lambda value: value / 10
            self.recent = collections.deque(maxlen=3)
            self.counts = collections.defaultdict(Tally)
            self.numpy, self.torch = np.random.default_rng(1), torch.Generator().manual_seed(1)
            self.array, self.asked = np.zeros(2), 0

        def begin_task(self, model, task):
            if task.index == 0:
                self.model, self.live, self.first_task = model, model.weights, task
                self.view, self.random = model.layers()[0].B, task.random("mine")
                self.layer = torch.nn.Linear(1, 1, device=model.device)
                torch.nn.init.ones_(self.layer.weight), torch.nn.init.ones_(self.layer.bias)
                self.optimizer = torch.optim.Adam(self.layer.parameters(), lr=0.1)
                self.slow = torch.zeros_like(model.weights)
                self.slow_B = model.layers(self.slow)[0].B
                self.inner = Ewc(strength=1, samples=2)
                self.one = self.same = [torch.ones((), device=model.device)]
            self.inner.begin_task(model, task)
            self.kept = {task.example("a new input", "yes"), task.examples[0]}

        def observe(self, model, batch, step):
            assert self.model is model and self.live is model.weights and self.one is self.same
            self.layer(self.one[0][None]).square().sum().backward()  # never zeroed, so .grad is state too
            self.optimizer.step()
            self.slow += model.weights.detach()
            self.array += self.numpy.random(2)
            self.counts[step % 2].total += self.random.random() + torch.rand((), generator=self.torch).item()
            factor = self.array.sum() + self.counts[0].total + sum(self.recent) + self.asked
            factor += self.layer.weight.item() + self.view.sum().item() + self.slow_B.sum().item()
            more = sorted(self.kept, key=lambda item: item.id) + self.first_task.batch(step)[:1]
            more += self.memory.sample(step)
            gradient = model.gradient(batch) + self.scale(float(factor)) * model.gradient(more)
            self.recent.append(model.update(gradient).l2)

        def penalty(self, model, replaying):
            return self.view.square().sum() + (self.inner.penalty(model, replaying) or 0)

        def weights_for(self, model, task):
            self.asked += 1
            return model.weights / self.asked
"""
TIMED = "memory: ${memory}\nreplay: ${replay}\n"
SCHEDULES = {
    "defaults: [fixed, _self_]\ncue: {_target_: my_method.Mine}": """
        class Mine(Cue):
            name, label, last = "mine", "Mine", None

            def value(self, reading):
                before, self.last = self.last, reading
                return reading.loss - before.loss if before else 0.0
    """,
    "defaults: [baseline, _self_]\n_target_: my_method.Mine": """
        class Mine(DriftClock):
            seen = 0

            def after_step(self, step, prober):
                self.seen += 1
                decision = super().after_step(step, prober)
                return Decision(decision.passes + (self.seen % 5 == 0), decision.trace)
    """,
    TIMED
    + "schedule:\n  _target_: my_method.Mine\n  inner: {_target_: cl_sweep.replay.DriftClock, clock: '${clock}'}": """
        class Mine(Schedule):
            def __init__(self, inner):
                self.inner = inner

            def start_task(self, stage):
                self.inner.start_task(stage)

            def after_step(self, step, prober):
                return self.inner.after_step(step, prober)
    """,
    TIMED + "_target_: my_method.Mine": """
        import itertools

        class Mine(Schedule):
            def __init__(self):
                self.load_state_dict({"seen": 0})

            def after_step(self, step, prober):
                self.seen = next(self.numbers)
                return Decision(passes=int(self.seen % 5 == 0))

            def state_dict(self):
                return {"seen": self.seen}

            def load_state_dict(self, state):
                self.seen, self.numbers = state["seen"], (number for number in itertools.count(state["seen"] + 1))
    """,
}


def test_a_methods_attributes_of_every_kind_come_back(study, tmp_path, monkeypatch, device):
    arguments = write_plugin(tmp_path, KEEPS_EVERYTHING, "_target_: my_method.Mine\nmemory: ${memory}")
    arguments += ("compute.score_tokens=160", f"compute.device={device}")
    whole, resumed = study.run(*arguments, "study=whole"), run_in_pieces(study, monkeypatch, arguments, 7)
    assert resumed.trace == whole.trace and resumed.predictions == whole.predictions
    assert resumed.tokens == whole.tokens


@pytest.mark.parametrize("file", SCHEDULES, ids=["cue", "subclass", "built-in inside", "state_dict"])
def test_a_users_schedule_or_cue_resumes_exactly(study, tmp_path, monkeypatch, file):
    arguments = write_plugin(tmp_path, SCHEDULES[file], file)
    whole = study.run(*arguments, "study=whole")
    assert whole.result["replays"] and run_in_pieces(study, monkeypatch, arguments, 11).essence() == whole.essence()


def test_a_schedule_without_a_state_dict_may_keep_only_what_can_be_saved(study, tmp_path, capsys):
    code = "class Mine(Schedule):\n    def __init__(self): self.numbers = (number for number in range(9))"
    arguments = write_plugin(tmp_path, code, TIMED + "_target_: my_method.Mine")
    assert "Mine.numbers cannot be saved" in refusal(capsys, study.arguments(*arguments))


@pytest.mark.parametrize(
    "name", [b"os\nmkdir", b"pathlib\nos.mkdir", b"pathlib\nPath.mkdir", b"cl_sweep.files\nwrite_atomically"]
)
def test_loading_a_checkpoint_calls_no_function_that_it_names(study, tmp_path, name):
    attributes = runner_for(study, "method=none").attributes
    content = b"\x80\x04c" + name + b"\n(V" + os.fsencode(tmp_path / "made") + b"\ntR."
    with pytest.raises(UserError, match="cannot hold"):
        attributes.load({"pickle": content, "tensors": []})
    assert not (tmp_path / "made").exists()
