"""W&B, offline."""

import json
import shutil
import signal
import struct

import psutil
import pytest
import wandb
from helpers import plan
from interruptions import stopping_at
from wandb.proto.wandb_internal_pb2 import Record

from cl_sweep.train.loop import Runner

FILE_HEADER, BLOCK, CHUNK_HEADER = 7, 32768, 7


@pytest.fixture(autouse=True)
def end_the_helper_process():
    yield
    wandb.teardown()


def records(path):
    """A .wandb file is a LevelDB log: records in chunks that never cross a block's end."""
    content, at, record = path.read_bytes(), FILE_HEADER, b""
    while at + CHUNK_HEADER <= len(content):
        if BLOCK - at % BLOCK < CHUNK_HEADER:
            at += BLOCK - at % BLOCK
            continue
        length, kind = struct.unpack_from("<HB", content, at + 4)
        record += content[at + CHUNK_HEADER : at + CHUNK_HEADER + length]
        at += CHUNK_HEADER + length
        if kind in (1, 4):  # a whole record, or its last chunk
            yield Record.FromString(record)
            record = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def all_records(run):
    """Oldest first. The folders' names give the second only, and two attempts may begin within one."""
    files = sorted(run.path.glob("wandb/offline-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns)
    return [record for path in files for record in records(path)]


def read_back(run):
    found = all_records(run)
    starts = [record.run for record in found if record.HasField("run")]
    history = [values(record.history.item) for record in found if record.HasField("history")]
    summary = {key: value for record in found for key, value in values(record.summary.update).items()}
    return starts, history, summary


def test_a_sweep_of_four_holds_four_runs_with_the_right_values(study):
    ids = set()
    for run in study.sweep("cue=kl,perf", "lambda=2,4", "wandb.mode=offline", "study=mirror", "tags=[new idea,2]"):
        starts, history, summary = read_back(run)
        result = run.result
        ids |= {start.run_id for start in starts}
        assert (starts[0].run_group, starts[0].display_name) == ("mirror", run.path.name)
        assert list(starts[0].tags) == ["new idea", "2"]
        assert values(starts[0].config.update)["lambda"] == result["schedule"]["lambda"]
        steps = [row for row in history if "loss" in row]
        assert [row["stream_step"] for row in steps] == list(range(1, 25))
        for key in ("loss", "tau", "cue_kl", "cue_perf"):
            assert [row.get(key) for row in steps] == [step.get(key) for step in run.steps]
        assert [row["replays"] for row in history if "replays" in row][-1] == result["replay_passes"]
        assert all(summary[key] == result[key] for key in ("op", "bwt", "replay_passes", "scores"))
        [table] = run.path.glob("wandb/offline-*/files/media/table/score_matrix*")
        assert [row[1:] for row in json.loads(table.read_text())["data"]] == result["scores"]
    assert len(ids) == 4


def test_a_resumed_run_continues_under_its_id(study, monkeypatch):
    with stopping_at(monkeypatch, stage=1, step=3):
        assert study.main("method=gate", "wandb.mode=offline") == 128 + signal.SIGTERM
    starts, history, _ = read_back(run := study.run("method=gate", "wandb.mode=offline"))
    assert sum(record.HasField("preempting") for record in all_records(run)) == 1
    assert starts[-1].resume  # or `wandb sync` would replace the first folder's steps
    assert len(starts) > 1 and len({start.run_id for start in starts}) == 1
    assert [row["stream_step"] for row in history if "loss" in row] == list(range(1, 25))
    assert [row for row in history if "alpha" in row][-1]["alpha"] == run.result["schedule"]["alpha"]


def test_a_stopped_run_is_preempted_even_if_the_signal_ends_the_helper_process(study, monkeypatch):
    advance = Runner.advance

    def stop_as_slurm_does(runner):
        advance(runner)
        if (runner.cursor.stage, runner.cursor.step) == (1, 3):
            [helper] = [child for child in psutil.Process().children() if "wandb" in child.name()]
            helper.terminate()
            helper.wait(20)
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Runner, "advance", stop_as_slurm_does)
    assert study.main("wandb.mode=offline") == 128 + signal.SIGTERM
    found = all_records(plan(f"output_dir={study.output_dir}")[0].folder)
    assert any(record.HasField("preempting") for record in found)


def test_a_run_that_was_deleted_in_wandb_goes_on_under_a_new_id(study, monkeypatch):
    with stopping_at(monkeypatch, stage=1, step=3):
        study.main("wandb.mode=offline")
    folder, init = plan(f"output_dir={study.output_dir}")[0].folder, wandb.init
    deleted = json.loads(folder.wandb_id_path.read_text())["id"]

    def as_the_server(**options):
        if options["id"] == deleted:
            raise wandb.errors.CommError(f"run {deleted} was previously created and deleted; try a new run id")
        return init(**options)

    monkeypatch.setattr(wandb, "init", as_the_server)
    starts, _, summary = read_back(run := study.run("wandb.mode=offline"))
    assert starts[-1].run_id != deleted and summary["op"] == run.result["op"]


def test_a_run_that_is_made_again_has_a_new_id(study):
    ids = []
    for _ in range(2):
        run = study.run("wandb.mode=offline")
        ids.append(read_back(run)[0][0].run_id)
        shutil.rmtree(run.path)
    assert ids[0] != ids[1]


@pytest.mark.parametrize("broken", ["wandb.init", "wandb.Run.log", "wandb.Run.finish"])
def test_no_fault_costs_a_run(study, monkeypatch, capsys, broken):
    def fail(*arguments, **options):
        raise ConnectionResetError("the helper is gone")

    monkeypatch.setattr(broken, fail)
    assert study.run("wandb.mode=offline").result["replay_passes"] > 0
    assert capsys.readouterr().out.count("W&B failed") == 1


def test_neither_the_command_line_nor_the_environment_is_sent(study, monkeypatch):
    setup = "launcher.setup=['export KEY=made_up_token']"
    monkeypatch.setattr("sys.argv", ["cl-sweep", setup])
    monkeypatch.setenv("SLURM_JWT", "made_up_token")
    run = study.run("wandb.mode=offline", "method=none", "stream.orders=[[mood]]", "train.epochs=1", setup)
    wandb.teardown()
    sent = "".join(map(str, all_records(run)))
    assert "stream_step" in sent and "made_up_token" not in sent
