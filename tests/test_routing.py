"""Gates and output statistics give the same on the fast path as through transformers, however a batch is computed."""

import pytest
import torch
from models import learner_for, mixed_batch, model_folder

WAYS = ("compute.path=auto", "compute.micro_batch_size=2", "compute.gradient_checkpointing=true")
OPTIONS = ("lora.targets=[q_proj,v_proj,up_proj]", "model.precision=fp32")


def routed(rule, *overrides):
    learner = learner_for(model_folder("qwen3"), *OPTIONS, "lora.dropout=0.3", *overrides)
    adapter = learner.adapter
    adapter.add_weights({"gates": torch.randn(32, 2, generator=torch.Generator().manual_seed(0))})
    gates = adapter.extra["gates"]
    if rule == "by token":
        adapter.route(lambda layer, x: (x @ gates).softmax(-1), None)
    else:
        adapter.route(None, lambda batch: 3 * torch.stack([gates[int(item.id)] for item in batch]))
    return learner


@pytest.mark.parametrize("rule", ["by token", "by example"])
def test_a_routed_adapter_has_the_same_gradient_and_outputs_in_every_way(monkeypatch, rule, device):
    monkeypatch.setattr("cl_sweep.model.fast.decoder.MLP_PIECE_TOKENS", 50)
    plain = routed(rule, f"compute.device={device}", "compute.path=plain")
    batch = mixed_batch(4)  # whose first rows stop first, so that the others move with their gates
    expected, outputs = plain.gradient(batch, 0), plain.generate(batch)
    assert expected[1][-64:].abs().max() > 1e-4  # the router's
    for way in WAYS if device == "cpu" else WAYS[:1]:
        learner = routed(rule, f"compute.device={device}", way)
        torch.testing.assert_close(learner.gradient(batch, 0), expected, atol=1e-4, rtol=1e-3)
        assert learner.generate(batch) == outputs
        torch.testing.assert_close(learner.logits(batch)[1], plain.logits(batch[1:2])[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("path", ["auto", "plain"])
def test_gradient_checkpointing_keeps_its_masks_and_gates_through_a_teachers_pass(path):
    def distilled(*overrides):
        learner = routed("by example", f"compute.path={path}", *overrides)

        def loss(logits, item):
            with learner.adapter.switched_off():
                return (logits - learner.logits([item])[0]).square().mean(-1)

        return learner.gradient(mixed_batch(3), 0, loss)

    torch.testing.assert_close(distilled("compute.gradient_checkpointing=true"), distilled(), atol=0, rtol=0)


@pytest.mark.parametrize("way", [*WAYS, "compute.path=plain"])
def test_output_sums_count_each_examples_tokens_once(way):
    learner, batch, seen = learner_for(model_folder("qwen3"), *OPTIONS, "lora.dropout=0", way), mixed_batch(5), []
    adapter, moved = learner.adapter, learner.weights.detach().clone()
    adapter.grow(seed=0)
    adapter.set_weights(moved.flip(0))
    with learner.summing_outputs(abs) as sums:
        learner.gradient(batch, 0)

    adapter.modules[-1].register_forward_hook(lambda _, inputs, output: seen.append((inputs[0][0], output[0])))
    for item in batch:
        adapter.model(input_ids=torch.tensor([item.prompt + item.answer[:-1]]))
    inputs, outputs = (torch.cat(parts) for parts in zip(*seen, strict=True))
    ranks = inputs @ adapter.layers(adapter.weights)[-1].A.T
    torch.testing.assert_close(sums[-1], (ranks.abs().sum(0), outputs.abs().sum(0)), rtol=1e-4, atol=1e-3)
