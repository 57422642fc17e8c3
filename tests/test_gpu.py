"""What only a GPU does. These tests run on the machine's own, or else on a simulated one."""

import itertools
from dataclasses import replace

import pytest
import torch
from helpers import options_in
from interruptions import stopping_at
from models import (
    ALL_LAYERS,
    TWO_STEPS,
    assert_same,
    gradient,
    learner_for,
    mixed_batch,
    model_folder,
    one_instruction,
)
from torch.nn.attention.varlen import varlen_attn

import cl_sweep
from cl_sweep.cli import main
from cl_sweep.model.fast.attention import PaddedAttention, VarlenAttention
from cl_sweep.model.fast.comparison import Comparison
from cl_sweep.model.fast.frozen import DiskCache
from cl_sweep.model.fast.graphs import Graphs
from cl_sweep.model.layout import bucket

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]

ON_GPU = ("compute.device=cuda",)
SHORT = (*ON_GPU, *TWO_STEPS, "data.holdout=4", "compute.reuse_first_task=false")
# The other schedules ask nothing of the device that these two do not.
METHODS = sorted(options_in("method") - options_in("schedule") | {"gate", "forecast"})
PROMPT = ["How is the mood?\nThe happy owl.\nAnswer:"]


@pytest.fixture
def graphs_at_once(monkeypatch):
    """By this clock, what is timed later takes less, whatever else the machine does."""
    ticks = itertools.count()
    monkeypatch.setattr("cl_sweep.model.fast.graphs.perf_counter", lambda: next(ticks) ** 0.5)
    monkeypatch.setattr("cl_sweep.model.fast.graphs.CALLS_BEFORE_RECORDING", 0)


def resumed(study, monkeypatch, settings, stage):
    with stopping_at(monkeypatch, stage, step=1):
        assert study.main(*settings) != 0
    run = study.run(*settings)
    provenance = run.result["provenance"]
    assert (provenance["device"], provenance["precision"]) == (torch.cuda.get_device_name(), "bf16")
    return run


def assert_it_loads(run):
    model = cl_sweep.load_model(run.path, task="mood")
    assert model._learner.device.type == "cuda" and len(model.generate(PROMPT, max_new_tokens=2)) == 1


@pytest.mark.parametrize("method", METHODS)
def test_each_method_resumes(study, monkeypatch, method):
    settings = (*SHORT, f"method={method}", f"model.path={model_folder('one block')}", "eval.max_new_tokens=2")
    run = resumed(study, monkeypatch, settings, stage=0 if method == "joint" else 1)
    if method in ("olora", "moelora", "sapt", "per_task"):  # whose adapters are stored in ways of their own
        assert_it_loads(run)


def test_t5_resumes_exactly_and_its_model_loads(study, monkeypatch):
    settings = (*SHORT, "method=olora", "schedule=gate", f"model.path={model_folder('t5')}", "eval.max_new_tokens=2")
    settings += ("lora.layers=1", "compute.gradient_checkpointing=true")
    whole = study.run(*settings, "study=whole")
    assert resumed(study, monkeypatch, settings, stage=1).essence() == whole.essence()
    assert_it_loads(whole)


def test_a_shared_first_task_and_the_frozen_layers_cache_change_nothing(study):
    settings = (*ON_GPU, *TWO_STEPS, "lora.layers=1", "eval.max_new_tokens=2")
    study.run(*settings, "method=none")
    warm = study.run(*settings, "method=gate")
    assert warm.reused and warm.essence() == study.run(*settings, "method=gate", "study=cold").essence()


def test_a_runs_graphs_change_no_bit(study, graphs_at_once, capsys):
    settings = (*SHORT, "method=baseline", "train.epochs=2", "eval.max_new_tokens=3")
    run = study.run(*settings)
    assert "without CUDA graphs" not in capsys.readouterr().out
    assert run.losses[3] < run.losses[0] and run.result["replay_passes"] > 0
    assert study.run(*settings, "study=plain", "compute.cuda_graphs=false").essence() == run.essence()


@pytest.mark.parametrize(
    ("architecture", "precision", "attention"),
    [("sliding", "bf16", VarlenAttention), ("llama", "fp32", PaddedAttention)],
)
def test_the_fast_path_is_as_exact_as_transformers(architecture, precision, attention):
    options = (model_folder(architecture), "compute.device=cuda", f"model.precision={precision}", ALL_LAYERS)
    fast = learner_for(*options)
    assert fast.engine.attention is attention
    assert Comparison(learner_for(*options, "compute.path=plain"), mixed_batch(4)).check(fast).startswith("agrees")


@pytest.mark.parametrize("setting", ["model.precision=fp32", "compute.gradient_checkpointing=true"])
def test_a_graph_serves_later_batches_weights_and_masks(graphs_at_once, setting):
    options = (model_folder("qwen3"), "compute.device=cuda", "lora.dropout=0.3", setting)
    plain, graphed = learner_for(*options, "compute.cuda_graphs=false"), learner_for(*options)
    # The long batch moves the masks and the keys, which the earlier graphs read.
    batches = [one_instruction(6, 0), one_instruction(6, 1), mixed_batch(), one_instruction(6, 0)]
    for seed, batch in enumerate(batches):
        assert_same(gradient(graphed, batch, seed), gradient(plain, batch, seed), 1e-4)
        batch = [replace(item, max_new_tokens=3) for item in batch]
        assert graphed.generate(batch) == plain.generate(batch)
        for learner in (plain, graphed):
            learner.set_weights(learner.weights.detach() * 1.2)
    assert 1 < len(graphed.engine.training_graphs.recorded) < len(batches) and graphed.engine.inference_graphs.recorded


def test_a_pass_inside_a_loss_leaves_the_graph_that_waits_for_its_gradient_alone(graphs_at_once):
    def distilled(learner):
        def loss(logits, item):
            return (logits - learner.logits([replace(item, prompt=item.prompt[:-1])])[0]).square().mean(-1)

        return [learner.gradient(one_instruction(3), seed, loss) for seed in range(2)]

    options = (model_folder("qwen3"), "compute.device=cuda")
    plain = distilled(learner_for(*options, "compute.cuda_graphs=false"))
    torch.testing.assert_close(distilled(learner_for(*options)), plain)


@pytest.mark.parametrize("fault", ["waits", "counts its calls"])
def test_a_graph_that_fails_or_differs_is_given_up(graphs_at_once, caplog, fault):
    calls = itertools.count()
    function = (lambda x: x * x.sum().item()) if fault == "waits" else (lambda x: x * (3 + (next(calls) == 1)))
    graphs, ones = Graphs(is_on=True), torch.ones(3, device="cuda")
    assert graphs(function, [ones], None).tolist() == [3] * 3
    assert not (graphs.is_on or graphs.recorded) and "without CUDA graphs" in caplog.text
    assert torch.rand(2, device="cuda", generator=torch.Generator("cuda")).isfinite().all()  # the GPU still works


def test_graphs_are_for_shapes_that_come_back_and_only_if_they_are_faster(monkeypatch):
    graphs, ticks = Graphs(is_on=True), itertools.count()
    monkeypatch.setattr("cl_sweep.model.fast.graphs.MAX_GRAPHS", 2)
    for size, calls, power in [(1, 5, 0.5), (2, 5, 0.5), (3, 4, 0.5), (4, 9, 2), (1, 1, 0.5), (5, 5, 0.5)]:
        monkeypatch.setattr("cl_sweep.model.fast.graphs.perf_counter", lambda power=power: next(ticks) ** power)
        for value in range(calls):
            assert graphs(torch.neg, [torch.full((size,), value, device="cuda")], None).tolist() == [-value] * size
    assert [shape for _, shape in graphs.recorded] == [(1,), (5,)] and len(graphs.speed_ups) == 4


def test_graphs_give_way_before_a_batch_is_split(graphs_at_once, monkeypatch):
    learner, batch = learner_for(model_folder("qwen3"), "compute.device=cuda"), one_instruction()
    expected, logits = gradient(learner, batch), learner.engine.logits

    def small_memory(features):
        if learner.engine.training_graphs.recorded:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return logits(features)

    monkeypatch.setattr(learner.engine, "logits", small_memory)
    assert_same(gradient(learner, batch), expected)
    assert not (learner.fitting or learner.engine.training_graphs.is_on)
    assert learner.engine.training_graphs.releases == 3 and learner.engine.inference_graphs.is_on


def test_attention_that_sees_ahead_is_given_up(monkeypatch, caplog):
    def both_ways(*inputs, **options):
        return varlen_attn(*inputs, **options | {"window_size": (-1, -1)})

    monkeypatch.setattr("cl_sweep.model.fast.attention.varlen_attn", both_ways)
    assert learner_for(model_folder("qwen3"), "compute.device=cuda").engine.attention is PaddedAttention
    assert "differs from that of padded attention" in caplog.text


def test_frozen_layers_decode_as_the_whole_model_does_and_keep_no_keys(tmp_path, graphs_at_once):
    options = (model_folder("qwen3"), "compute.device=cuda", "model.precision=fp32", "lora.layers=1")
    cached, whole, batch = learner_for(*options), learner_for(*options), mixed_batch(4)
    batch[0] = replace(batch[0], max_new_tokens=1)  # which has finished before any key is needed
    cached.engine.cache_frozen_blocks(DiskCache(tmp_path, "model", 10**9))
    assert_same(gradient(cached, batch), gradient(whole, batch))
    size = sum(path.stat().st_size for path in tmp_path.iterdir())
    assert cached.generate(batch) == whole.generate(batch) and cached.engine.inference_graphs.is_on
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) == size > 0


def test_doctor_passes(study, capsys, graphs_at_once):
    small = (*TWO_STEPS, f"model.path={model_folder('one block')}", "eval.max_new_tokens=2")
    assert main(["doctor", *study.arguments("compute.device=auto", *small)]) == 0
    output = capsys.readouterr().out
    assert "of the GPU's" in output and "the same numbers as without them" in output


def test_sizes_are_rounded_up_by_a_step_or_an_eighth():
    assert [bucket(size, 128) for size in (1, 128, 129, 2048, 2049, 4097)] == [128, 128, 256, 2048, 2304, 4608]
