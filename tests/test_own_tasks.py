"""stream=files, on files as people really save them."""

import json
import os
import shutil
from pathlib import Path

import datasets
import pandas as pd
import pytest
from helpers import QUICK, ROOT, hash_of, plan, refusal, write
from own_tasks import fault, read, reading, stream

from cl_sweep.cli import main
from cl_sweep.data.streams import Sources
from cl_sweep.train.execute import execute
from cl_sweep.train.signals import StopRequest

ROWS = [("plain", "007"), ('a, b; "c"\nd', "NA"), ("é {x} ${x} <|endoftext|>", "true"), ("last", "0")]
CLEAN = 'input,output\nplain,007\n"a, b; ""c""\nd",NA\né {x} ${x} <|endoftext|>,true\nlast,0\n'
OBJECTS = [{"input": text, "output": answer} for text, answer in ROWS]
LINES = "".join(json.dumps(row) + "\n" for row in OBJECTS)


def delimited(delimiter):
    return pd.DataFrame(OBJECTS).to_csv(sep=delimiter, index=False)


FORMS = {
    "bom": ("train.csv", "\ufeff" + CLEAN),
    "crlf": ("train.csv", CLEAN.replace("\n", "\r\n")),
    "cr": ("train.csv", CLEAN.replace("\n", "\r")),
    "no last newline": ("train.csv", CLEAN.rstrip()),
    "blank rows": ("train.csv", "\n" + CLEAN.replace("007\n", "007\n\n,\n  \n") + ",\n\n"),
    "tabs": ("train.tsv", delimited("\t")),
    "header case and spaces": ("Train.CSV", CLEAN.replace("input,output", " Input , OUTPUT ")),
    "spaces after commas": ("train.csv", CLEAN.replace(",007", ", 007 ")),
    "extra columns": ("train.csv", pd.DataFrame(OBJECTS).assign(note="x").to_csv()),
    "empty last columns": ("train.csv", pd.DataFrame(OBJECTS).assign(**{"": ""}).to_csv(index=False)),
    "title": ("train.csv", 'My "data, v2\nExported today;;\n\n' + CLEAN),
    "json lines": ("train.jsonl", "\ufeff" + LINES.replace("\n", "\r\n\r\n")),
    "json lines as .json": ("train.json", LINES),
    "json": ("train.json", json.dumps(OBJECTS, indent=2)),
    "json values": (
        "train.json",
        json.dumps(OBJECTS).replace('"true"', "true").replace('"0"', "0").replace('"input"', '"Input "'),
    ),
    "json wrapped": ("train.json", json.dumps({"version": 1, "data": OBJECTS})),
    "prompt and answer": ("train.csv", CLEAN.replace("input,output", "prompt,answer")),
    "parquet": ("train-00000-of-00001.parquet", pd.DataFrame(OBJECTS).to_parquet()),
}


def load(root, *overrides):
    [run] = plan(*stream(root), "train.limit=null", "eval.limit=null", *overrides)
    return {task.name: task for task in Sources().load(run.settings, run.checksums)}


def one_task(root, name, content, *overrides):
    write(root / "t" / name, content)
    return load(root, *overrides)["t"]


def pairs(task):
    return [(item.input, item.references[0]) for item in sorted((*task.train, *task.scored), key=lambda item: item.id)]


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_saved_gives_the_clean_files_rows_and_run(tmp_path, form):
    write(tmp_path / "clean" / "t" / "train.csv", CLEAN)
    root = tmp_path / "mes données (1), v=2"
    for hidden in (
        ".DS_Store",
        "t/._train.csv",
        "t/~$train.csv",
        "__MACOSX/t/train.csv",
        ".ipynb_checkpoints/a",
        "README.md",
        "t/notes.txt",
    ):
        write(root / hidden, b"\x00\xff")
    write(root / "t" / FORMS[form][0], FORMS[form][1])
    task, checksums = reading(root)
    assert pairs(task) == ROWS and checksums == reading(tmp_path / "clean")[1]


@pytest.mark.parametrize(("name", "separator"), [("semicolon", ";"), ("tab", "\t"), ("bar", "|")])
@pytest.mark.parametrize("rows", [OBJECTS, OBJECTS[::3]], ids=["with quotes", "without"])
def test_another_separator_is_refused_with_the_setting_that_gives_the_same_run(tmp_path, name, separator, rows):
    write(tmp_path / "t" / "train.csv", pd.DataFrame(rows).to_csv(index=False))
    expected = hash_of(*stream(tmp_path))
    write(tmp_path / "t" / "train.csv", f"sep={separator}\n" + pd.DataFrame(rows).to_csv(sep=separator, index=False))
    assert "stream.tasks.t.separator to comma, semicolon" in fault(tmp_path)
    assert hash_of(*stream(tmp_path), f"stream.separator={name}") == expected


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_refused_with_the_setting_that_settles_it(tmp_path, encoding):
    path = write(tmp_path / "t" / "train.csv", CLEAN, encoding)
    assert str(path) in (message := fault(tmp_path)) and f"stream.tasks.t.encoding={encoding}" in message
    assert pairs(read(tmp_path, encoding=encoding)["t"]) == ROWS


def test_quotes_that_are_plain_text(tmp_path):
    write(tmp_path / "t" / "train.tsv", 'text\tlabel\n"Hi" she said\t1\n"open\t0\n')
    assert "row 2" in (message := fault(tmp_path)) and "stream.quotes=false" in message
    assert pairs(load(tmp_path, "stream.quotes=false")["t"]) == [('"Hi" she said', "1"), ('"open', "0")]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("train.csv", "premise,label\na,b\n", "lacks a column: it has ['premise', 'label']"),
        ("train.csv", "", "has no examples"),
        ("train.csv", "text,label\n", "has no examples"),
        ("train.csv", "text,label\na,b\n", "has one row"),
        ("train.csv", 'text,label\n"a\nb",c\nwell, yes,d\n', "row 4: its 3 cells"),
        ("train.csv", "text,label,,\na,b,,\nwell, yes,d,\n", "row 3: its 4 cells"),
        ("train.csv", "text,label,notes\na,b,\nwell, yes,d,\n", "row 3: its 4 cells"),
        ("train.tsv", 'text\tlabel\n"great\tpos\nbad\tneg\n6 feet 2"\tneg\n', "it swallows whole rows"),
        ("train.csv", "text,label\na,b\nlabel,text\nb,a\n", "row 3: the header comes again"),
        (
            "train.jsonl",
            '{"text": "a", "label": "b", "Label": "c"}',
            "row 1: an example should be an object, whose keys differ",
        ),
        ("train.jsonl", '{"instruction": "a", "inputs": "b", "output": "c"}', "row 1 lacks a column"),
        ("train.csv", "text,label\na,b\nc\n", "row 3: its 1 cells"),
        ("train.csv", "text,label\na,b\nc, \n", "row 3: 'label' is empty"),
        ("train.csv", "text,label\na,b\n,c\n", "row 3: 'text' is empty"),
        ("train.csv", 'text,label\na,b\n"c,d\ne,f\n', "row 3: a quoted cell does not end"),
        ("train.csv", "text,label,Label\na,b,c\n", "two columns called 'label'"),
        ("train.csv", "text,label,input,output\na,b,c,d\n", "input/output or as text/label"),
        ("train.jsonl", LINES + "{broken\n", "line 5 on, is not valid JSON"),
        ("train.jsonl", LINES + '{"input": "a"}\n', "row 5 lacks a column"),
        ("train.jsonl", LINES + '{"input": "a", "output": null}\n', "row 5: 'output' is missing"),
        ("train.jsonl", LINES + '{"input": {"a": 1}, "output": "b"}\n', "row 5: 'input' holds a dict"),
        ("train.jsonl", LINES + '{"input": "\\ud83d", "output": "b"}\n', "row 5: 'utf-8' codec"),
        ("train.jsonl", LINES + "[1]\n", "row 5: an example should be an object"),
        ("train.json", '[\n{"input": "a", "output": "b"},\n]', "not valid JSON"),
        ("train.parquet", "not parquet", "not a whole Parquet file"),
        ("train.xlsx", "PK", "Save it as"),
        pytest.param(
            "train.csv", CLEAN + "é" * 500_001 + ",a\n", "row 7: the example is over 1 MB", id="large example"
        ),
    ],
)
def test_a_fault_is_reported_with_file_row_and_cause(tmp_path, name, content, words):
    path = write(tmp_path / "t" / name, content)
    assert str(path) in (message := fault(tmp_path)) and words in message


def test_an_answer_beyond_the_context_is_refused_before_any_weights_load(study, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("cl_sweep.model.build.load_backbone", lambda *_: pytest.fail("weights were loaded"))
    path = write(tmp_path / "tasks" / "t" / "train.csv", CLEAN + "a," + "b" * 9000)
    assert f"{path}, row 7: a prompt of" in refusal(capsys, study.arguments(*stream(tmp_path / "tasks")))


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("stream.path=~nobody_at_all/tasks", "is not a folder"),
        ("order=2", "has no order 2"),
        ("stream.orders=[a,b]", "no task 'b'"),
        ("stream.orders=0", "should be a number from 1"),
        ("stream.tasks.b.metric=rouge_l", "no task 'b'"),
        ("stream.tasks.a.metrik=rouge_l", "Did you mean 'metric'"),
        ("stream.metric=bleu", "no metric 'bleu'"),
        ("stream.encoding=klingon", "should be an encoding"),
        ("stream.separator=colon", "'semicolon'"),
        ("stream.template=no column", "names no column"),
        ("stream.input=question", "and needs question"),
    ],
)
def test_faults_in_the_streams_keys(tmp_path, capsys, override, words):
    write(tmp_path / "a" / "train.csv", CLEAN)
    assert words in refusal(capsys, [*QUICK, *stream(tmp_path), override])


@pytest.mark.parametrize(
    ("train", "test", "words"),
    [
        ("text,label\na,0\nb,1\n", "text,label\nc,no\nd,yes\n", "shares no label with train"),
        ("instruction,input,output\ni,a,b\n", "input,output\nc,d\n", "Give both the same columns"),
    ],
)
def test_a_test_file_that_does_not_fit_its_train_file(tmp_path, train, test, words):
    write(tmp_path / "t" / "train.csv", train)
    write(tmp_path / "t" / "test.csv", test)
    assert words in fault(tmp_path)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("tasks:\n  a: {path: t}\n  a: {path: t}\n", "stands twice"),
        ("tasks:\n  a: {dataset: t}\n", "007"),
        ("tasks:\n  a: {dataset: {name: x}}\n", "needs a `path`"),
        ("tasks: [a, b]", "should hold keys and their values"),
        ("taks: {}", "Did you mean 'tasks'"),
        ("tasks:\n  a: {train: gone.csv}\n", "No such file"),
    ],
)
def test_faults_in_a_streams_yaml(tmp_path, capsys, content, words):
    write(tmp_path / "t" / "train.csv", CLEAN)
    assert words in refusal(capsys, [*QUICK, *stream(write(tmp_path / "s.yaml", content))])


def test_orders(tmp_path):
    for name in ("task10", "Task2", "task1"):
        write(tmp_path / name / "train.csv", CLEAN)
    orders = [run.settings.tasks for run in plan(*stream(tmp_path), "order=all", "stream.orders=99")]
    assert orders[0] == ("task1", "Task2", "task10") and len(set(orders)) == len(orders) == 6
    assert [run.settings.tasks for run in plan(*stream(tmp_path), "order=all")] == orders[:3]
    assert plan(*stream(tmp_path), "stream.orders=[[task1,Task2],[task10,task1]]", "order=2")[0].settings.tasks == (
        "task10",
        "task1",
    )


def test_a_task_without_a_file_to_score_on_gets_a_seeded_split(tmp_path):
    task = one_task(tmp_path, "train.csv", "input,output\n" + "".join(f"q{at},a{at}\n" for at in range(50)))
    assert (len(task.train), len(task.scored), task.scored_in_train) == (40, 10, 0)
    assert "sets aside 10 of its 50" in " ".join(task.notes)
    assert load(tmp_path, "seed=1", "eval.split=test")["t"].scored == task.scored

    write(tmp_path / "t" / "test.csv", CLEAN)
    task = load(tmp_path, "eval.split=dev")["t"]
    assert (len(task.train), len(task.scored), task.notes[0]) == (50, 4, "t has no dev file, so it is scored on test")
    write(tmp_path / "t" / "validation.csv", "input,output\nq1,a1\n")
    assert [len(load(tmp_path, f"eval.split={split}")["t"].scored) for split in ("dev", "test")] == [1, 4]


@pytest.mark.parametrize(
    ("content", "metric", "labels"),
    [
        ("text,label\na,0\nb,1\n", "exact_match", ("0", "1")),
        ("input,output\n" + "a,very good\nb,bad\n" * 2, "exact_match", ("bad", "very good")),
        ("input,output\na,-3\nb,3.5\n", "exact_match", ()),
        ("input,output\nq,no solution\n" + "".join(f"q,{at}\n" for at in range(9)), "exact_match", ()),
        ("input,output\na,a whole sentence\nb,another\n", "rouge_l_unicode", ()),
        ("input,output\na,今天天气很好\nb,你好\n", "rouge_l_unicode", ()),
    ],
)
def test_the_metric_is_chosen_and_stated(tmp_path, content, metric, labels):
    task = one_task(tmp_path, "train.csv", content)
    assert (task.metric, task.labels) == (metric, labels)
    assert f"is scored by {metric.removesuffix('_unicode')}, which suits" in " ".join(task.notes)
    assert load(tmp_path, "stream.tasks.t.metric=rouge_l")["t"].metric == "rouge_l_unicode"


def test_alpaca_rows_keep_their_own_instructions(tmp_path):
    rows = [{"instruction": "Add.", "input": "1 2", "output": 3}, {"instruction": "Greet.", "output": "Hi"}]
    task = one_task(tmp_path, "train.json", json.dumps(rows))
    assert sorted((item.instruction, item.input) for item in (*task.train, *task.scored)) == [
        ("Add.", "1 2"),
        ("Greet.", ""),
    ]
    assert task.instruction == ""


def test_natural_instructions(tmp_path):
    instances = [
        {"id": "x", "input": "a", "output": ["b c", "d"]},
        {"input": "e", "output": "f g"},
        {"input": "h", "output": [""]},
    ]
    task = one_task(
        tmp_path,
        "train.json",
        json.dumps({"Definition": ["Do so."], "Positive Examples": [{}], "Instances": instances}),
    )
    assert (task.instruction, {item.references for item in (*task.train, *task.scored)}) == (
        "Do so.",
        {("b c", "d"), ("f g",)},
    )
    assert "leaves out 1 row" in " ".join(task.notes)


def test_o_loras_real_layout():
    root = Path(os.environ.get("CL_SWEEP_DATA_MIRROR", "none")) / "cmnfriend" / "O-LoRA"
    if not root.is_dir():
        pytest.skip("needs O-LoRA's files in a CL_SWEEP_DATA_MIRROR folder")
    tasks = load(next(root.glob("*/CL_Benchmark")), "stream.orders=[COPA,CB]", "stream.held_out=[]")
    sizes = {name: (len(task.train), len(task.scored), len(task.labels)) for name, task in tasks.items()}
    assert (sizes["COPA"], sizes["CB"]) == ((400, 100, 2), (250, 56, 3))


def test_named_columns_a_template_and_an_instruction_stay_text(tmp_path):
    content = "The Premise,claim,gold\n{claim} ${x},b,yes\nc,d,no\n"
    typed = (
        "stream.template=P: {the premise}\\n{{C}} ${y}: {claim}",
        "stream.output=Gold",
        "stream.instruction=It's ${x}, {y} or \\${z ?",
    )
    task = one_task(tmp_path, "train.csv", content, *typed)
    assert pairs(task)[0] == ("P: {claim} ${x}\n{C} ${y}: b", "yes")
    assert task.instruction == "It's ${x}, {y} or \\${z ?"
    assert pairs(load(tmp_path, "stream.input=claim", "stream.output=gold")["t"]) == [("b", "yes"), ("d", "no")]


def test_a_yaml_stream_of_files_and_datasets(tmp_path):
    write(tmp_path / "stream" / "data" / "mine.csv", CLEAN)
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["neg", "pos"])})
    part = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [0, 1, -1]}, features)
    datasets.DatasetDict(train=part, held=part).save_to_disk(tmp_path / "stream" / "saved")
    write(tmp_path / "stream" / "hub_like" / "train.jsonl", LINES)
    path = write(
        tmp_path / "stream" / "mine.yaml",
        "\ufefftasks:\r\n  007: {train: data/mine.csv, instruction: 'Keep ${x} and ${a b'}\r\n"
        "  no: {dataset: saved, test: held}\r\n  loaded: {dataset: {path: hub_like}}\r\n",
    )
    tasks = load(path)
    assert list(tasks) == ["007", "no", "loaded"]
    assert (tasks["007"].instruction, pairs(tasks["007"]), pairs(tasks["loaded"])) == (
        "Keep ${x} and ${a b",
        ROWS,
        ROWS,
    )
    assert (tasks["no"].labels, len(tasks["no"].scored)) == (("neg", "pos"), 2)
    assert hash_of("stream=mine", config_dirs=[tmp_path]) == hash_of(*stream(path))
    assert load(path, "stream.tasks.007.instruction=Other")["007"].instruction == "Other"


def test_changing_one_row_makes_a_new_run_and_moving_the_folder_does_not(study, tmp_path):
    write(tmp_path / "here" / "t" / "train.csv", CLEAN + "".join(f"q{at},a\n" for at in range(100)))
    study.run(*stream(tmp_path / "here"))
    moved = shutil.move(tmp_path / "here", tmp_path / "there")
    assert study.sweep(*stream(moved)) == []
    write(moved / "t" / "train.csv", (moved / "t" / "train.csv").read_text().replace("q99", "q100"))
    assert len(study.sweep(*stream(moved))) == 1


def test_a_planned_run_keeps_its_rows_when_the_file_changes(study, tmp_path):
    write(tmp_path / "tasks" / "t" / "train.csv", CLEAN)
    path = write(tmp_path / "tasks" / "t" / "test.csv", "input,output\nq,before\n")
    [run] = plan(*stream(tmp_path / "tasks"), f"output_dir={study.output_dir}")
    path.write_text("input,output\nq,after\n")
    assert execute(run, StopRequest()).state == "finished"
    assert study.finished()[0].predictions["after-01/01-t.jsonl"][0]["references"] == ["before"]


def test_the_documented_example_runs(study, capsys):
    run = study.run(*stream(ROOT / "docs" / "examples" / "stream.yaml"), "recipe=small", "method=baseline")
    assert (run.result["stream"], run.result["tasks"]) == ("travel", ["reviews", "capitals"])
    assert "a seeded split sets aside 2 of its 10" in capsys.readouterr().out


def test_inspect_audits_without_loading_weights(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("cl_sweep.model.build.load_backbone", lambda *_: pytest.fail("weights were loaded"))
    write(tmp_path / "t" / "train.csv", "text,label\n" + f"{'x' * 30},yes\n" * 3 + f"{'x' * 31},no\n")
    write(tmp_path / "t" / "test.csv", f"text,label\n{'x' * 30},yes\nnew,maybe\n")
    assert main(["inspect", *QUICK, *stream(tmp_path), "stream.instruction=Say."]) == 0
    output = " ".join(capsys.readouterr().out.split())
    for words in (
        "trains on 4 of 4, scores 2 of 2",
        "exact_match",
        "yes 75%, no 25%",
        "train lacks: maybe",
        "1 of the 2 scored inputs also",
        "memory 1 example",
        "longest 44",
        "4 of 4 train and 1 of 2 scored inputs, to 24",
        f"Say. {'x' * 24} Answer: ",
    ):
        assert words in output


@pytest.mark.parametrize("scored_file", [None, "dev.csv", "test.csv"])
def test_the_holdout_is_never_what_a_later_run_scores(tmp_path, scored_file):
    if scored_file:
        write(tmp_path / "t" / scored_file, "input,output\nother,a\n")
    rows = "input,output\n" + "".join(f"row {at},a\n" for at in range(30))
    usual = one_task(tmp_path, "train.csv", rows, "data.holdout=5")
    tuning = load(tmp_path, "data.holdout=5", "eval.split=holdout")["t"]
    assert (tuning.train, tuning.scored) == (usual.train, usual.holdout)
    assert not set(tuning.scored) & set(usual.scored)
