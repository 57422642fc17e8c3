"""`tables` on stored predictions, by another metric or another paper's rules."""

import json
import shutil

import pytest
from helpers import Study, refusal, write

from cl_sweep.cli import main
from cl_sweep.metrics import SCORERS
from cl_sweep.report.reading import read_folders
from cl_sweep.report.rescoring import Rescoring
from cl_sweep.store.folder import find_runs

OWN = "def lengths(output, references, source):\n    return len(source) + len(output)\n"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    root = tmp_path_factory.mktemp("rescoring")
    for task in ("first", "second", "general"):
        for split in ("train", "dev"):
            rows = [{"input": f"a b c {split[0]}{at}", "output": [f"a b f{at}", "x"]} for at in range(4)]
            write(root / "tasks" / task / f"{split}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    stream = ("stream=files", f"stream.path={root / 'tasks'}", "stream.metric=exact_match", "stream.held_out=[general]")
    return Study(root / "outputs").run(*stream, "method=none", "eval.matrix=all").path


@pytest.fixture
def folder(stored, tmp_path):
    return shutil.copytree(stored, tmp_path / "runs" / "one")


def answer(folder, output):
    for path in folder.glob("predictions/*/*"):
        rows = [json.loads(line) for line in path.read_text().splitlines()]
        path.write_text("".join(json.dumps(row | {"output": output.format(at)}) + "\n" for at, row in enumerate(rows)))


def all_scores(folder, **how):
    [run], _ = read_folders(find_runs(folder), Rescoring(**how))
    assert run.scores.shape == (3, 3)
    return set(run.scores.round(6).flat)


@pytest.mark.parametrize(
    ("output", "how", "score"),
    [
        ("X", {}, 100),
        ("X", {"first_reference": True}, 0),
        ("X", {"normalize": "none"}, 0),
        ("x.", {}, 0),
        ("x.", {"normalize": "punctuation"}, 100),
        ("b", {"metric": "token_f1"}, round(200 / 3, 6)),
        ("a b e", {"metric": "sari", "first_reference": True}, 75),
    ],
)
def test_the_untrained_model_and_held_out_tasks_are_evaluated_again_too(folder, output, how, score):
    answer(folder, output)
    assert all_scores(folder, **how) == {score}


def test_every_metric_gives_a_right_answer_100(folder):
    answer(folder, "a b f{}")
    assert {name: round(*all_scores(folder, metric=name, first_reference=True)) for name in SCORERS} == dict.fromkeys(
        SCORERS, 100
    )


def test_an_own_metric_is_imported_only_when_the_user_points_to_it(folder, tmp_path, capsys):
    conf = write(tmp_path / "conf" / "my_metrics.py", OWN).parent
    answer(folder, "x")
    result = json.loads((folder / "result.json").read_text())
    result["data"]["first"]["metric"] = "my_metrics.lengths"
    write(folder / "result.json", json.dumps(result))
    assert main(["tables", str(folder), "--rescore"]) == 2
    assert "holds my_metrics as --config-dir" in capsys.readouterr().out
    assert main(["tables", str(folder), "--rescore", "-cd", str(conf)]) == 0
    assert "54.50" in capsys.readouterr().out  # 9 and 100
    assert main(["tables", str(folder), "--metric", "my_metrics.lengths", "--references=first", "-cd", str(conf)]) == 0
    assert "scored again by my_metrics.lengths, first references" in capsys.readouterr().out


def test_what_cannot_be_evaluated_again_is_named(folder, capsys):
    assert "Did you mean 'sari'" in refusal(capsys, ["tables", folder, "--metric", "sarri"])
    shutil.rmtree(folder / "sources")
    assert "sari needs the inputs of first" in read_folders(find_runs(folder), Rescoring("sari"))[1][-1]


@pytest.mark.parametrize("how", [{"normalize": "punctuation"}, {"metric": "exact_match_no_punctuation"}])
def test_an_output_that_now_counts_as_right_is_no_longer_invalid(folder, how):
    answer(folder, "x.")
    result = json.loads((folder / "result.json").read_text())
    write(
        folder / "result.json",
        json.dumps(
            result
            | {
                "invalid_labels": [[100, 100]] * 2,
                "data": {task: facts | {"labels": ["x"]} for task, facts in result["data"].items()},
            }
        ),
    )
    [run], _ = read_folders(find_runs(folder), Rescoring(**how))
    assert (run.measures()["op"], run.recorded["invalid"]) == (100, 0)
