"""A perfect learner scores 100, and a wrong answer does not."""

import shutil
from dataclasses import replace

import pytest
import transformers
from helpers import QUICK, hash_of, plan, refusal, settings_of, write
from own_tasks import as_lines, stream

from cl_sweep.data.audit import check_it_can_be_scored, task_warnings
from cl_sweep.data.encoding import Encoder
from cl_sweep.data.streams import Sources
from cl_sweep.data.tasks import TextExample, TextTask
from cl_sweep.errors import UserError
from cl_sweep.metrics import score_answer
from cl_sweep.model.tiny import tiny_folder


@pytest.fixture(scope="module")
def lossy():
    """As T5's, it reads a line break as a space, and knows no brace and no Chinese."""
    pieces = ["<pad>", "</s>", "<unk>", "▁", *map(chr, range(33, 123))]
    return transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)


def encoded(tokenizer, answers, metric="exact_match", text="Why?"):
    rows = tuple(TextExample(str(at), text, (answer,)) for at, answer in enumerate(answers))
    task = TextTask("t", "", metric, (), scored=rows)
    return task, Encoder(tokenizer, 99, 99, None, has_encoder=True).encode_task(task)


@pytest.mark.parametrize(
    ("answers", "metric", "ceiling"),
    [
        (["1 2", "1\n2", "{a}", "你好"], "exact_match", 25),
        (["1\n2", "{a}"], "rouge_l", 100),
        (["yes", "..."], "rouge_l", 50),
        (["Why not"], "sari", 100),
    ],
)
def test_the_ceiling_is_what_survives_the_tokenizer_and_the_metric(lossy, answers, metric, ceiling):
    assert encoded(lossy, answers, metric)[1].ceiling == ceiling


def test_a_few_lost_answers_are_shown_and_many_are_refused(lossy):
    published = settings_of()
    own = replace(published, stream=replace(published.stream, source="files"))
    task, few = encoded(lossy, ["a"] * 23 + ["a\nb"] * 2)
    check_it_can_be_scored(few, published)
    assert [text[:23] for text in task_warnings(task, few, published)] == ["t has a ceiling of 92: "]
    for settings, many in ((own, few), (published, encoded(lossy, ["a", "a\nb"] * 3)[1])):
        with pytest.raises(UserError, match=r"cannot be scored.\nThe tokenizer makes 'a b' of 'a\\nb'"):
            check_it_can_be_scored(many, settings)
    check_it_can_be_scored(encoded(lossy, ["a"] * 99 + ["a\nb"])[1], own)
    with pytest.raises(UserError, match=r"rouge_l scores the right answer '\.\.\.' as 0"):
        check_it_can_be_scored(encoded(lossy, ["..."], "rouge_l")[1], own)
    with pytest.raises(UserError, match="the model cannot read them"):
        check_it_can_be_scored(encoded(lossy, ["A"], text="你好 世界 你好 世界")[1], published)


def test_a_run_and_inspect_refuse_before_any_weights_load(lossy, study, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("cl_sweep.model.build.load_backbone", lambda *_: pytest.fail("weights were loaded"))
    lossy.save_pretrained(shutil.copytree(tiny_folder(settings_of().data.cache), tmp_path / "model"))
    rows = ({"input": f"After {at}", "output": f"{at + 1}\n{at + 2}"} for at in range(20))
    write(tmp_path / "tasks" / "t" / "train.jsonl", as_lines(rows))
    settings = *stream(tmp_path / "tasks"), f"model.path={tmp_path / 'model'}"
    for command in (study.arguments(*settings), ["inspect", *QUICK, *settings]):
        assert "t has a ceiling of 0" in refusal(capsys, command)


@pytest.mark.parametrize(
    ("answers", "labels", "metric"),
    [
        (["-1", "0", "1"], 3, "exact_match"),
        (["C", "C++", "C#"], 3, "exact_match"),
        (["+", "none"], 2, "exact_match"),
        ([str(number) for number in range(-150, 150)], 0, "exact_match"),
        (["good", "good.", "so-so"], 2, "exact_match_no_punctuation"),
    ],
)
@pytest.mark.parametrize("asked", ["eval.normalize=punctuation", "stream.metric=exact_match_no_punctuation"])
def test_normalising_never_merges_two_labels(tmp_path, answers, labels, metric, asked):
    rows = ({"input": f"row {at}", "output": answer} for at, answer in enumerate(answers * 4))
    write(tmp_path / "t" / "train.jsonl", as_lines(rows))
    settings = settings_of(*stream(tmp_path), asked)
    [task] = Sources().load(settings, Sources().checksums(settings))
    assert (len(task.labels), task.metric) == (labels, metric)
    assert not any(
        score_answer(task.metric, other, [label]) for label in task.labels for other in {"", *task.labels} - {label}
    )


def test_a_benchmarks_numbers_keep_their_signs_and_points(real_data):
    trace = "stream=trace", "stream.held_out=[MeetingBank]", "eval.limit=null", "eval.normalize=punctuation"
    [run] = plan(*trace)
    [task] = Sources().load(run.settings, {"NumGLUE-ds": run.checksums["NumGLUE-ds"]})
    assert task.metric == "exact_match" and "keeps_signs" in run.checksums["NumGLUE-ds"]
    assert "whole_text" not in run.identity["model"]


def test_boxed_answers_are_scored_by_their_box_and_by_a_new_version_of_the_metric(tmp_path, monkeypatch):
    rows = ({"input": f"row {at}", "output": rf"Divide: $\boxed{{\frac{{{at}}}{{7}}}}$."} for at in range(20))
    write(tmp_path / "t" / "train.jsonl", as_lines(rows))
    settings, now = settings_of(*stream(tmp_path)), hash_of(*stream(tmp_path))
    assert Sources().load(settings, Sources().checksums(settings))[0].metric == "final_number"
    monkeypatch.setattr("cl_sweep.data.own.task.VERSIONS", {})
    assert hash_of(*stream(tmp_path)) != now
