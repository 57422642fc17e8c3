"""GPUs that cannot be used, memory that runs out, and deterministic kernels."""

import os

import pytest
import torch
import transformers
from helpers import example, refusal, write
from models import TWO_STEPS, learner_for, mixed_batch, model_folder

import cl_sweep
from cl_sweep.errors import UserError
from cl_sweep.model.device import choose_device
from cl_sweep.model.learner import Learner


@pytest.fixture
def old_driver(tmp_path, monkeypatch):
    write(tmp_path / "bin" / "nvidia-smi", "#!/bin/sh\necho 'Tesla V100-SXM2-32GB, 535.183.01'").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)


def failing(error):
    def first_kernel(*arguments, **options):
        raise error

    return first_kernel


@pytest.mark.parametrize(("build", "words"), [("13.0", "built for CUDA 13.0"), (None, "built without CUDA")])
def test_a_gpu_that_was_given_is_never_swapped_for_the_cpu(study, capsys, monkeypatch, old_driver, build, words):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    monkeypatch.setattr("torch.version.cuda", build)
    monkeypatch.setattr("torch.ones", failing(RuntimeError("The driver is too old") if build else AssertionError()))
    message = refusal(capsys, study.arguments("compute.device=auto"))
    assert all(part in message for part in ("given GPU 3", "driver 535.183.01", words, "#the-right-torch"))


@pytest.mark.parametrize(
    ("error", "words"),
    [("no kernel image is available\nSearch for", "no kernel image.*V100"), ("out of memory", "no free memory")],
)
def test_a_gpu_that_cannot_run_a_kernel_is_named(monkeypatch, old_driver, error, words):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.ones", failing(RuntimeError(f"CUDA error: {error}")))
    with pytest.raises(UserError, match=words):
        choose_device("auto")


def test_a_workstation_whose_gpu_goes_unused_is_told(study, capsys, old_driver):
    study.run("compute.device=auto", "method=none", *TWO_STEPS)
    assert "has a GPU that torch cannot use" in capsys.readouterr().out


def test_after_running_out_of_memory_the_cache_shrinks_and_the_size_is_remembered(monkeypatch):
    learner = learner_for(model_folder("qwen3"))
    batch = [example(prompt=range(at, at + 20)) for at in range(8)]
    outputs, full_cache = learner.generate(batch), len(learner.engine.cache.memory)
    attention, sizes = learner.engine.attention, []

    def small_memory(layout, decoder):  # the cache has been allocated by now
        sizes.append(len(layout.slots))
        if len(learner.engine.cache.memory) > full_cache / 4:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return attention(layout, decoder)

    monkeypatch.setattr(learner.engine, "attention", small_memory)
    assert learner.generate(batch) == learner.generate(batch) == outputs
    assert sizes == [8, 4] + [2] * 8
    learner.generate([example(prompt=range(at, at + 7)) for at in range(8)])
    assert sizes[10:] == [4, 4]  # more of the shorter ones fit


def test_probes_that_do_not_fit_are_measured_in_parts(monkeypatch):
    learner, batch = learner_for(model_folder("qwen3")), mixed_batch(5)
    snapshot = learner.probe(batch[:3], generate=False).features
    learner.set_weights(learner.weights.detach() * 1.3)
    features, logits = learner.probe(batch, generate=False).features, learner.engine.logits
    whole = learner.measure(batch, features, snapshot)

    def small_memory(rows):
        if len(rows) > 10:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return logits(rows)

    monkeypatch.setattr(learner.engine, "logits", small_memory)
    torch.testing.assert_close(learner.measure(batch, features, snapshot), whole, atol=1e-5, rtol=1e-4)
    assert learner.fitting and len(whole.kl) == 3


def test_a_head_that_is_widened_in_pieces_gives_the_logits_in_fp32(monkeypatch):
    monkeypatch.setattr("cl_sweep.model.fast.engine.WIDENED_ROWS", 100)
    engine = learner_for(model_folder("qwen3"), "model.precision=bf16").engine
    features = torch.randn(3, 32, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(engine.logits(features), features @ engine.model.lm_head.weight.float().T)


@pytest.mark.gpu
def test_a_gpu_keeps_only_a_small_decoding_cache_after_its_batch(monkeypatch, gpu):
    learner = learner_for(model_folder("qwen3"), "compute.device=cuda")
    learner.generate(mixed_batch(2))
    small = learner.engine.cache.memory.nbytes
    monkeypatch.setattr("cl_sweep.model.fast.engine.KEPT_CACHE_BYTES", small)
    learner.generate(mixed_batch(3))
    assert small > learner.engine.cache.memory.nbytes == 0


@pytest.mark.gpu
@pytest.mark.parametrize(("typed", "expected"), [((), True), (("compute.deterministic=false",), False)])
def test_a_gpu_is_deterministic_by_default_and_for_the_run_alone(study, monkeypatch, gpu, typed, expected):
    update, seen = Learner.update, set()

    def watching(*arguments):
        seen.add((torch.are_deterministic_algorithms_enabled(), torch.backends.cuda.cudnn_sdp_enabled()))
        return update(*arguments)

    monkeypatch.setattr(Learner, "update", watching)
    run = study.run("method=none", *TWO_STEPS, "eval.max_new_tokens=2", "compute.device=cuda", *typed)
    assert seen == {(expected, False)} and run.result["provenance"]["deterministic"] == expected
    assert torch.backends.cuda.cudnn_sdp_enabled() and not torch.are_deterministic_algorithms_enabled()


def test_loading_a_model_leaves_the_callers_process_as_it_is(study, monkeypatch, device):
    def settings():
        logging = transformers.logging
        return torch.backends.cuda.cudnn_sdp_enabled(), logging.get_verbosity(), logging.is_progress_bar_enabled()

    before, run = settings(), study.run("method=none", *TWO_STEPS)
    monkeypatch.setattr("cl_sweep.model.device.ctypes", None)
    assert len(cl_sweep.load_model(run.path, device=device).generate(["A"], 2)) == 1
    assert settings() == before == (True, transformers.logging.WARNING, True)
