"""GPUs that cannot be used, memory that runs out, and deterministic kernels."""

import os

import pytest
import torch
import transformers
from helpers import example, refusal, write
from models import learner_for, save_model

import cl_sweep
from cl_sweep.train.loop import Runner


@pytest.fixture
def old_driver(tmp_path, monkeypatch):
    write(tmp_path / "bin" / "nvidia-smi", "#!/bin/sh\necho 'Tesla V100-SXM2-32GB, 535.183.01'").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)


@pytest.mark.parametrize(("build", "words"), [("13.0", "built for CUDA 13.0"), (None, "built without CUDA")])
def test_a_gpu_that_was_given_is_never_swapped_for_the_cpu(study, capsys, monkeypatch, old_driver, build, words):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    monkeypatch.setattr("torch.version.cuda", build)
    message = refusal(capsys, study.arguments("compute.device=auto"))
    assert all(part in message for part in ("given GPU 3", "driver 535.183.01", words, "#the-right-torch"))


def test_a_build_without_kernels_for_the_card_is_named(study, capsys, monkeypatch, old_driver):
    def no_kernel(*arguments, **options):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nSearch for")

    for name, value in {"cuda.is_available": lambda: True, "cuda.device_count": lambda: 1, "ones": no_kernel}.items():
        monkeypatch.setattr(f"torch.{name}", value)
    message = refusal(capsys, study.arguments("compute.device=auto"))
    assert "no kernel image" in message and "V100" in message


def test_a_workstation_whose_gpu_goes_unused_is_told(study, capsys, old_driver):
    study.run("compute.device=auto")
    assert "has a GPU that torch cannot use" in capsys.readouterr().out


def test_after_running_out_of_memory_the_cache_shrinks_and_the_size_is_remembered(tmp_path, monkeypatch):
    learner = learner_for(save_model("qwen3", tmp_path))
    batch = [example(prompt=range(at, at + 20)) for at in range(8)]
    outputs, full_cache = learner.generate(batch), len(learner.engine.cache.memory)
    attention, sizes = learner.engine._attention, []

    def small_memory(layout):  # the cache has been allocated by now
        sizes.append(len(layout.slots))
        if len(learner.engine.cache.memory) > full_cache / 4:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return attention(layout)

    monkeypatch.setattr(learner.engine, "_attention", small_memory)
    assert learner.generate(batch) == learner.generate(batch) == outputs
    assert sizes == [8, 4] + [2] * 8
    learner.generate([example(prompt=range(at, at + 7)) for at in range(8)])
    assert sizes[10:] == [4, 4]  # more of the shorter ones fit


@pytest.mark.gpu
@pytest.mark.parametrize(("typed", "expected"), [((), True), (("compute.deterministic=false",), False)])
def test_a_gpu_is_deterministic_by_default_and_for_the_run_alone(study, monkeypatch, gpu, typed, expected):
    advance, seen = Runner.advance, set()

    def watching(runner):
        seen.add((torch.are_deterministic_algorithms_enabled(), torch.backends.cuda.cudnn_sdp_enabled()))
        advance(runner)

    monkeypatch.setattr(Runner, "advance", watching)
    run = study.run("method=none", "train.limit=4", "compute.device=cuda", *typed)
    assert seen == {(expected, False)} and run.result["provenance"]["deterministic"] == expected
    assert torch.backends.cuda.cudnn_sdp_enabled() and not torch.are_deterministic_algorithms_enabled()


def test_loading_a_model_leaves_the_callers_process_as_it_is(study, monkeypatch, device):
    def settings():
        logging = transformers.logging
        return torch.backends.cuda.cudnn_sdp_enabled(), logging.get_verbosity(), logging.is_progress_bar_enabled()

    before, run = settings(), study.run("method=none", "train.limit=4")
    monkeypatch.setattr("cl_sweep.model.allocator.ctypes", None)
    assert len(cl_sweep.load_model(run.path, device=device).generate(["A"], 2)) == 1
    assert settings() == before == (True, transformers.logging.WARNING, True)
