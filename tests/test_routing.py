"""Routed adapters and output statistics give the same on the fast path as through transformers."""

import pytest
import torch
from helpers import advance_to, runner_for

WAYS = ("compute.path=plain", "compute.path=auto", "compute.micro_batch_size=2")


def in_each_way(study, *overrides):
    """Runners with the same weights, in the second task."""
    settings = (*overrides, "lora.targets=[q_proj,v_proj,up_proj]", "model.precision=fp32", "memory.fraction=0.3")
    runners = [advance_to(runner_for(study, *settings, way), 1, "end") for way in WAYS]
    adapter = runners[0].learner.adapter
    for runner in runners[1:]:
        runner.learner.adapter.restore(adapter.snapshot(adapter.weights))
    return runners


@pytest.mark.parametrize("method", ["moelora", "sapt"])
def test_a_routed_adapter_has_the_same_gradient_and_outputs_on_both_paths(study, monkeypatch, method, device):
    monkeypatch.setattr("cl_sweep.model.decoder.MLP_PIECE_TOKENS", 50)
    plain, *fast = in_each_way(study, f"method={method}", f"compute.device={device}")
    batch = [*plain.stages[0].examples[:3], *plain.stages[1].examples[:2]]
    loss, gradient = plain.learner.gradient(batch, 0)
    assert gradient[-64:].abs().max() > 1e-4  # the router's
    for runner in fast:
        torch.testing.assert_close(runner.learner.gradient(batch, 0), (loss, gradient), atol=1e-4, rtol=1e-3)
        assert runner.learner.generate(batch) == plain.learner.generate(batch)
        assert runner.learner.probe(batch, generate=True).outputs == plain.learner.generate(batch)
        for item, logits in zip(batch, runner.learner.logits(batch), strict=True):
            torch.testing.assert_close(logits, plain.learner.logits([item])[0], atol=1e-4, rtol=0)


def test_rows_that_stop_early_keep_their_own_gates(study):
    plain, fast, _ = in_each_way(study, "method=sapt")
    batch = [item for stage in plain.stages for item in stage.examples[:2]]  # whose answers have other lengths
    for runner in (plain, fast):
        runner.learner.adapter.router.by_example = lambda examples: torch.tensor(
            [[40.0 * (batch.index(item) % 3), -9.0 * batch.index(item)] for item in examples]
        )
    assert fast.learner.generate(batch[::-1]) == [plain.learner.generate([item])[0] for item in batch[::-1]]


def test_output_sums_count_each_examples_tokens_once_on_every_path(study):
    runners = in_each_way(study, "method=inclora", "lora.dropout=0")
    batch, found = runners[0].stage.examples[:5], []
    for runner in runners:
        with runner.model.summing_outputs(abs) as sums:
            runner.model.gradient(batch)
        found.append(sums)
    torch.testing.assert_close(found[1:], [found[0]] * 2, rtol=1e-4, atol=1e-3)

    adapter, layer, seen = runners[0].learner.adapter, runners[0].model.layers()[0], []
    adapter.modules[0].register_forward_hook(lambda _, inputs, output: seen.append((inputs[0][0], output[0])))
    for item in batch:
        adapter.model(input_ids=torch.tensor([item.prompt + item.answer[:-1]]))
    inputs, outputs = (torch.cat(parts) for parts in zip(*seen, strict=True))
    torch.testing.assert_close(
        found[0][0], ((inputs @ layer.A.T).abs().sum(0), outputs.abs().sum(0)), rtol=1e-4, atol=1e-3
    )
