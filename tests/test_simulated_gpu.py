"""The simulated GPU finds what a real one would, and what it counts stays within its budgets."""

import sys

import pytest
import torch
from helpers import runner_for
from models import (
    TWO_STEPS,
    gradient,
    learner_for,
    mixed_batch,
    model_folder,
)
from torch.overrides import TorchFunctionMode

from benchmarks.gpu_check import run_stages
from benchmarks.operations import counting
from benchmarks.simulated import simulated_gpu
from cl_sweep.model.fast.frozen import DiskCache
from cl_sweep.train.loop import Runner


@pytest.fixture
def simulated():
    with simulated_gpu() as device:
        yield device


@pytest.mark.parametrize(
    "fault",
    [
        lambda there, here: there + here,
        lambda there, here: torch.stack([there[0], here[0]]),
        lambda there, here: there.equal(here),
        lambda there, here: there.index_select(0, here.long()),
        lambda there, here: here[there.long()],
        lambda there, here: there.numpy(),
        lambda there, here: there.normal_(generator=torch.Generator()),
        lambda there, here: here.normal_(generator=torch.Generator("cuda")),
    ],
)
def test_it_refuses_what_cuda_refuses(simulated, fault):
    there, here = torch.ones(3, device="cuda"), torch.ones(3)
    assert (there * here[0])[:2].is_cuda and here.to(there).is_cuda and there.cpu().is_cpu and here.is_cpu
    with pytest.raises((RuntimeError, TypeError), match=r"same device|to numpy|for generator"):
        fault(there, here)


@pytest.mark.parametrize("careless", ["to_device", "set_frozen"])
def test_a_move_to_the_device_that_is_taken_out_is_found(simulated, careless):
    learner = learner_for(model_folder("one block"), "compute.device=cuda")
    learner.adapter.grow(seed=0)
    checkpointed = [tensor.cpu() for tensor in learner.adapter.frozen]

    def resume_and_step():
        learner.adapter.set_frozen(checkpointed)
        return gradient(learner, mixed_batch(1))[0]

    assert resume_and_step() > 0

    class WithoutThatMove(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            is_taken_out = function is torch.Tensor.to and sys._getframe(1).f_code.co_name == careless
            return arguments[0] if is_taken_out else function(*arguments, **options or {})

    with WithoutThatMove(), pytest.raises(RuntimeError, match="same device"):
        resume_and_step()


def test_a_step_a_probe_and_a_token_stay_within_their_budgets():
    with counting("train.limit=12", layers=2) as counter:
        step, plain_step = counter.step("none", graphs=True), counter.step("none", graphs=False)
        token, probe = counter.token(graphs=False), counter.probe("kl", graphs=False)
        assert counter.step("osft", graphs=True).launches > plain_step.launches  # on the plain path, which has none
    assert step.waits == plain_step.waits == token.waits == 1 and probe.waits == 2
    assert step.launches <= 100 < plain_step.launches <= 100 + 2 * 70 and 2 * 10 < token.launches <= 30 + 2 * 24


def test_a_step_of_a_first_task_that_is_to_be_shared_waits_once_too(simulated, study, monkeypatch):
    train, waits = Runner._train, []

    def counted(runner):
        before = simulated.waits.total()
        train(runner)
        waits.append(simulated.waits.total() - before)

    monkeypatch.setattr(Runner, "_train", counted)
    settings = ("compute.device=cuda", "compute.cuda_graphs=false", *TWO_STEPS, "eval.max_new_tokens=1")
    study.run(*settings, "method=none")
    assert (
        study.run(*settings, "method=agem", "memory.fraction=0.5").reused and set(waits) <= {0, 1} and sum(waits) == 6
    )


@pytest.mark.parametrize(("architecture", "precision"), [("qwen3", "fp32"), ("sliding", "fp32"), ("sliding", "bf16")])
def test_attention_never_falls_to_the_unfused_kernel(architecture, precision):
    folder = model_folder(architecture)
    with simulated_gpu() as device:
        learner = learner_for(folder, "compute.device=cuda", f"model.precision={precision}")
        gradient(learner, mixed_batch(2))
        learner.generate(mixed_batch(2))
        assert not device.launches["unfused attention"]
        query, key = (torch.ones(1, heads, 3, 8, device="cuda") for heads in (4, 2))
        torch.nn.functional.scaled_dot_product_attention(query, key, key, enable_gqa=True)
        assert device.launches["unfused attention"] == 1


def test_the_frozen_layers_keys_never_reach_the_host(tmp_path):
    folder, batch = model_folder("qwen3"), mixed_batch(4)
    with simulated_gpu() as device:
        learner = learner_for(folder, "compute.device=cuda", "lora.layers=1")
        learner.engine.cache_frozen_blocks(DiskCache(tmp_path / "cache", "model", 10**9))
        learner.generate(batch)
    assert device.bytes_to_host < sum(item.length for item in batch) * 32 * 2  # the hidden states, once


def test_a_run_on_another_gpu_makes_it_the_current_one(simulated, study, monkeypatch):
    chosen = []
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.set_device", chosen.append)
    runner_for(study, "compute.device=cuda:1")
    assert chosen == [torch.device("cuda:1")]


def test_a_part_of_the_gpu_check_that_fails_or_hangs_stops_no_other(tmp_path):
    hangs = (["timeit", "-n1", "import time; time.sleep(60)"], 0.1)
    plan = [{"first": (["no_such_module"], 60), "second": hangs}, {"third": (["calendar", "2026", "1"], 60)}]
    assert not run_stages(plan, {}, tmp_path / "report.txt")
    report = (tmp_path / "report.txt").read_text()
    assert all(words in report for words in ("first: FAILED", "No module", "second: OUT OF TIME", "third: ok", "Mo Tu"))
