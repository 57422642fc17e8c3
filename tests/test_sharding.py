"""A run that FSDP2 shards over two processes, against the same run in one."""

import signal
from types import SimpleNamespace

import pytest
import torch
from helpers import plan
from interruptions import CONTEXT, run_until
from models import TWO_STEPS, model_folder
from safetensors.torch import load_file

from cl_sweep.errors import UserError
from cl_sweep.store.folder import RunFolder
from cl_sweep.sweep.workers import local_places
from cl_sweep.train.checkpoint import load_checkpoint, save_checkpoint

# A penalty, products of gradients, an average, probes and passes. Batches of 3, 3, 1 leave a process without a row.
RUN = (
    *TWO_STEPS,
    "adapter=full",
    "method=ewc+agem",
    "method.ewc.samples=2",
    "schedule=gate",
    "ema.decay=0.5",
    "train.limit=7",
    "train.batch_size=3",
    "train.epochs=2",
    "train.lr=1e-3",
    "probe.count=2",
    "checkpoint.seconds=0",
)


@pytest.fixture
def quick_start(monkeypatch):
    """For the runs of this process. Those of a child spawn their own."""
    monkeypatch.setattr("cl_sweep.train.shards.multiprocessing", SimpleNamespace(get_context=lambda _: CONTEXT))


def assert_same_model(*runs):
    weights = [load_file(run.path / "adapter" / "model.safetensors") for run in runs]
    # Attention ignores most of a key's bias, so Adam moves that by rounding alone.
    weights = [{name: it for name, it in own.items() if not name.endswith("k_proj.bias")} for own in weights]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


def test_two_processes_that_are_killed_and_resumed_give_what_one_does(quick_start, study, capsys):
    alone = study.run(*RUN, "study=alone")
    assert run_until(study.arguments(*RUN, "launcher.gpus=2"), signal.SIGKILL, "train", 4) == -signal.SIGKILL
    assert study.main(*RUN) == 1 and "began with launcher.gpus=2" in "".join(capsys.readouterr())
    sharded = study.run(*RUN, "launcher.gpus=2")

    assert "Resuming at" in (sharded.path / "run.log").read_text() and sharded.result["provenance"]["shards"] == 2
    assert sharded.losses == pytest.approx(alone.losses, rel=1e-3) and alone.result["replays"]
    assert [step["l2"] for step in sharded.steps] == pytest.approx([step["l2"] for step in alone.steps], rel=1e-3)
    for key in ("hash", "replays", "scores"):
        assert sharded.result[key] == alone.result[key]
    assert sharded.tokens == alone.tokens and not (sharded.path / "shards").exists()
    assert_same_model(sharded, alone)


@pytest.mark.parametrize("model", ["t5", "phi"])
def test_other_models_learn_the_same_without_a_warning_and_save_tied_weights_once(quick_start, study, recwarn, model):
    settings = (*TWO_STEPS, f"model.path={model_folder(model)}", "adapter=full", "method=none", "train.lr=1e-3")
    assert_same_model(*(study.run(*settings, f"study={count}", f"launcher.gpus={count}") for count in (1, 2)))
    assert not [warning for warning in recwarn if "FSDP2" in str(warning.message)]


@pytest.mark.parametrize(("ours", "theirs", "expected"), [(3, [1, 2], 2), (2, [2, 3], 2), (1, [], None)])
def test_all_go_on_from_the_newest_checkpoint_that_all_have(tmp_path, ours, theirs, expected):
    folder, names = RunFolder(tmp_path), {f"checkpoint-{number:08d}.ckpt" for number in theirs}
    for number in range(1, ours + 1):
        save_checkpoint(folder, {"number": number})
    state = load_checkpoint(folder, lambda own: [own, names if isinstance(own, set) else True])
    assert (state and state["number"]) == expected
    assert [path.stem[-1] for path in folder.checkpoint_paths()[:1]] == ([str(expected)] if expected else [])


def test_checkpoints_that_another_process_has_lost_are_not_thrown_away(tmp_path):
    for _ in range(2):
        save_checkpoint(RunFolder(tmp_path), {})
    with pytest.raises(UserError, match="damaged"):
        load_checkpoint(RunFolder(tmp_path), lambda own: [own, set()])
    assert len(RunFolder(tmp_path).checkpoint_paths()) == 2


def test_a_machines_gpus_are_dealt_out_in_groups():
    [run] = plan("adapter=full", "launcher.gpus=2", "launcher.devices=[0,1,2,3,4]")
    assert [place.gpu for place in local_places(run.settings, runs=3)] == ["0,1", "2,3"]
