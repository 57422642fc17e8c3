"""The untrained model, tasks yet to come, held-out tasks, and the adapter after each task."""

import json

import pytest
from helpers import LEARNS, Study, hash_of, refusal, write
from interruptions import run_in_pieces
from models import outputs_in_plain_peft

from cl_sweep.metrics import forward_transfer

RUN = (*LEARNS, "train.epochs=2", "eval.limit=6", "method=mix", "compute.score_tokens=200")
EVERYTHING = (*RUN, "eval.matrix=all", "stream.held_out=[place]", "checkpoint.keep_adapters=true")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Study(tmp_path_factory.mktemp("transfer")).run(*EVERYTHING)


def outputs(rows):
    return [row["output"] for row in rows]


def test_the_worked_example():
    assert forward_transfer([[60, 35, 0], [80, 70, 38], [50, 65, 90]], [20, 30, 40]) == 1.5
    assert forward_transfer([[60]], [20]) is None


def test_more_evaluation_changes_no_training_and_neither_op_nor_bwt(run, study):
    plain, result = study.run(*RUN, "stream.orders=[[animal,mood]]"), run.result
    assert (run.losses, run.adapter) == (plain.losses, plain.adapter)
    assert [result[key] for key in ("tasks", "op", "bwt")] == [plain.result[key] for key in ("tasks", "op", "bwt")]
    assert [plain.result[key] for key in ("zero_shot", "fwt", "held_out_scores")] == [None, None, {}]

    def score(stage, name):
        rows = run.predictions[f"after-{stage:02d}/{name}.jsonl"]
        return sum(row["score"] for row in rows) / len(rows)

    assert result["zero_shot"] == [score(0, "01-animal"), score(0, "02-mood")]
    assert result["fwt"] == score(1, "02-mood") - score(0, "02-mood")
    assert result["held_out_scores"] == {"place": [score(stage, "03-place") for stage in range(3)]}
    assert result["data"]["place"]["train"] == 0


def test_each_tasks_adapter_gives_that_stages_predictions(run):
    assert sorted(path.name for path in (run.path / "adapters").iterdir()) == ["after-01-animal", "after-02-mood"]
    rows = run.predictions["after-01/02-mood.jsonl"]
    assert outputs_in_plain_peft(run.path / "adapters" / "after-01-animal", "mood", rows) == outputs(rows)
    assert len({tuple(outputs(run.predictions[f"after-0{stage}/02-mood.jsonl"])) for stage in range(3)}) == 3


def test_it_resumes_exactly_and_shares_a_first_task(run, study, monkeypatch):
    assert run_in_pieces(study, monkeypatch, EVERYTHING, pieces=5).essence() == run.essence()
    other = Study(study.output_dir / "other")
    other.run(*EVERYTHING, "method=none")
    shared = other.run(*EVERYTHING)
    assert shared.reused and shared.essence() == run.essence()
    assert (shared.path / "adapters" / "after-01-animal" / "adapter_config.json").is_file()


@pytest.mark.parametrize("method", ["per_task", "joint", "sapt"])
def test_a_method_needs_no_weights_for_a_task_that_it_has_not_met(study, method):
    run = study.run(f"method={method}", "eval.matrix=all", "stream.held_out=[mood]", "train.epochs=1")
    assert all(score is not None for row in run.result["scores"] for score in row)
    assert len(run.result["held_out_scores"]["mood"]) == len(run.result["stages"]) + 1
    assert (run.result["fwt"] is None) == (method == "joint")


def test_a_task_without_a_train_file_is_held_out(study, tmp_path):
    rows = "".join(json.dumps({"input": f"word {at}", "output": "ab"[at % 2]}) + "\n" for at in range(10))
    write(tmp_path / "tasks" / "learned" / "train.jsonl", rows)
    write(tmp_path / "tasks" / "general" / "test.jsonl", rows)
    result = study.run("stream=files", f"stream.path={tmp_path / 'tasks'}", "method=none", "eval.matrix=ends").result
    assert (result["tasks"], len(result["held_out_scores"]["general"])) == (["learned"], 2)


def test_tuning_never_reads_a_held_out_task():
    tuning = ("eval.split=holdout", "data.holdout=8")
    assert hash_of(*tuning, "stream.held_out=[place]") == hash_of(*tuning, "stream.orders=[[animal,mood]]")


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("stream.held_out=[plaec]", "Did you mean 'place'"),
        ("stream.held_out=[place,mood,animal]", "only held-out tasks"),
        ("stream.epochs={modo:2}", "Did you mean 'mood'"),
        ("data.template=alpacca", "plain, bare, alpaca or olora"),
        ("data.template={input}{label}", "{instruction} and {task}"),
    ],
)
def test_bad_settings_are_refused(study, capsys, argument, words):
    assert words in refusal(capsys, study.arguments(argument))


def test_a_finished_run_without_its_adapters_is_named(study, capsys):
    study.run("method=none", "train.epochs=1")
    assert study.sweep("method=none", "train.epochs=1", "checkpoint.keep_adapters=true") == []
    assert "finished without checkpoint.keep_adapters" in capsys.readouterr().out
