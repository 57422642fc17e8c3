"""`doctor` on this machine. test_slurm.py has it on a compute node."""

import errno
import math

import pytest
import torch
import wandb
from helpers import write
from models import save_model

from cl_sweep.cli import main
from cl_sweep.model.fast.decoding import DecodingCache
from cl_sweep.model.fast.engine import PackedEngine

TOPICS = ["output folder", "W&B", "data and model", "device", "loading", "fast path", "memory", "speed"]


def doctor(study, capsys, *settings):
    """The exit code, and by topic each line's verdict and text."""
    capsys.readouterr()
    code = main(["doctor", *study.arguments(*settings)])
    lines = [line for line in capsys.readouterr().out.replace("\n" + " " * 10, " ").splitlines() if line[:2] == "  "]
    return code, {line[10:].partition(":")[0]: (line[2:10].strip(), line[10:].partition(": ")[2]) for line in lines}


def failures(found):
    return {topic: text for topic, (verdict, text) in found.items() if verdict == "FAILED"}


def test_a_sound_machine_passes_and_nothing_is_left_behind(study, capsys):
    code, found = doctor(study, capsys, "wandb.mode=offline", "method=none,olora", "model.precision=bf16")
    assert (code, list(found)) == (0, TOPICS)
    assert found["fast path"][0] == "ok" and torch.__version__ in found["device"][1]
    assert not list(study.output_dir.iterdir())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("owner", "name", "spoil"),
    [
        (PackedEngine, "answer_logits", lambda logits: logits.flip(0)),
        (PackedEngine, "answer_logits", lambda logits: logits * math.nan),
        (PackedEngine, "answer_logits", lambda logits: logits + 0.03 * (logits - logits.detach())),  # the gradient only
        (DecodingCache, "attention", lambda attend: lambda *inputs: attend(*inputs).flip(1)),
    ],
)
def test_a_fast_path_that_computes_something_else_fails(study, capsys, monkeypatch, owner, name, spoil, precision):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: spoil(original(*arguments)))
    code, found = doctor(study, capsys, f"model.precision={precision}")
    assert code == 1 and "compute.path=plain" in failures(found)["fast path"]


def test_a_model_of_the_plain_path_is_only_noted(study, capsys, tmp_path):
    code, found = doctor(study, capsys, f"model.path={save_model('gpt2', tmp_path / 'gpt2')}")
    assert (code, found["fast path"][0], found["speed"][0]) == (0, "note", "ok")


@pytest.mark.parametrize(("fitting", "verdict"), [(2, "note"), (0, "FAILED")])
def test_batches_that_do_not_fit(study, capsys, monkeypatch, fitting, verdict):
    answer_logits = PackedEngine.answer_logits

    def small_memory(engine, batch, layout):
        if len(batch) > fitting:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return answer_logits(engine, batch, layout)

    monkeypatch.setattr(PackedEngine, "answer_logits", small_memory)
    assert doctor(study, capsys)[1]["memory"][0] == verdict


def test_every_fault_has_its_line_and_nothing_is_downloaded(study, capsys, monkeypatch, tmp_path):
    def refuse(*arguments, **options):
        raise OSError(errno.ENOLCK, "No locks available")

    for name in ("huggingface_hub.snapshot_download", "cl_sweep.data.download.urlopen"):
        monkeypatch.setattr(name, lambda *_, **__: pytest.fail("a download began"))
    monkeypatch.setattr("fcntl.lockf", refuse)
    monkeypatch.setattr(wandb, "login", lambda **options: False)
    monkeypatch.setattr(wandb, "setup", lambda settings: None)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    settings = ("model.path=nobody/nothing", "stream=standard_cl", "data.mirror=null", f"data.cache_dir={tmp_path}")
    code, found = doctor(study, capsys, *settings, "wandb.mode=online", "compute.device=auto")
    ways_out = {"output folder": "POSIX", "W&B": "wandb login", "data and model": "`stage`", "device": "build"}
    assert code == 1 and failures(found).keys() == ways_out.keys()
    assert all(words in failures(found)[topic] for topic, words in ways_out.items())
    assert "dbpedia is not on this machine" in failures(doctor(study, capsys, *settings[1:])[1])["data and model"]


def test_what_would_fail_only_once_a_run_starts(study, capsys, tmp_path):
    assert "no layer 'vproj'" in failures(doctor(study, capsys, "lora.targets=[vproj]")[1])["loading"]
    study.output_dir = write(tmp_path / "a file", "") / "outputs"
    assert list(failures(doctor(study, capsys)[1])) == ["output folder"]
