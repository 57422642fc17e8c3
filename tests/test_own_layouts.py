"""stream=files on the layouts and shapes in which tasks are published. Nothing in them is dropped in silence."""

import json

import datasets
import numpy as np
import pandas as pd
import pytest
from helpers import hash_of, plan, write
from own_tasks import as_lines, described, everything, fault, read, reading, stream, warnings_of

from cl_sweep.data.streams import Sources


def lay_out(root, names):
    """Each file's inputs give its name."""
    for name in names.split():
        rows = pd.DataFrame({"input": [f"{name} {at}" for at in range(2)], "output": "x"})
        text = rows.to_json(orient="records") if name.endswith("json") else rows.to_csv(index=False)
        write(root / name, text)


@pytest.mark.parametrize(
    ("names", "tasks", "unread"),
    [
        ("a/train.json a/eval.json a/test.json", {"a": "a/train.json a/eval.json"}, ""),
        ("a/training.csv a/Evaluation.csv", {"a": "a/training.csv a/Evaluation.csv"}, ""),
        (
            "a/train.csv a/dev_matched.csv a/dev_mismatched.csv",
            {"a": "a/train.csv a/dev_matched.csv"},
            "a/dev_mismatched.csv",
        ),
        ("a/train.csv a/dev.csv a/eval.csv a/old/x.xlsx", {"a": "a/train.csv a/dev.csv"}, "a/eval.csv a/old/x.xlsx"),
        (
            "a/train.csv a/test_old.csv b.csv README.txt a/run.py",
            {"a": "a/train.csv a/train.csv"},
            "a/test_old.csv b.csv",
        ),
        ("a/sst_train.csv a/sst_val.csv", {"a": "a/sst_train.csv a/sst_val.csv"}, ""),
        ("a/task.json a/results/gpt.json", {"a": "a/task.json a/task.json"}, "a/results/gpt.json"),
        (
            "t10.json t2_eval.json x.xlsx",
            {"t2_eval": "t2_eval.json t2_eval.json", "t10": "t10.json t10.json"},
            "x.xlsx",
        ),
        ("a.csv raw/x.csv outputs/default/run/config.yaml outputs/a.csv", {"a": "a.csv a.csv"}, "raw/x.csv"),
        ("a.csv a_dev.csv", {"a": "a.csv a_dev.csv"}, ""),
        ("a.csv a_dev.csv a_test2.csv a_test_hard.csv", {"a": "a.csv a_dev.csv"}, "a_test2.csv a_test_hard.csv"),
        (
            "m_train.csv m_dev_matched.csv m_dev_mismatched.csv",
            {"m": "m_train.csv m_dev_matched.csv"},
            "m_dev_mismatched.csv",
        ),
        (
            "train_a.csv dev_a.csv b.train.csv c-test.csv",
            {"a": "train_a.csv dev_a.csv", "b": "b.train.csv b.train.csv", "c": "c-test.csv"},
            "",
        ),
        (
            "train/a.csv train/b.csv dev/a.csv test/b.csv raw/a.csv",
            {"a": "train/a.csv dev/a.csv", "b": "train/b.csv test/b.csv"},
            "raw/a.csv",
        ),
        ("Train/a_train.csv val/a_val.csv", {"a": "Train/a_train.csv val/a_val.csv"}, ""),
        ("a/train.csv test/train.csv", {"a": "a/train.csv a/train.csv", "test": "test/train.csv test/train.csv"}, ""),
        ("train/train.csv", {"train": "train/train.csv train/train.csv"}, ""),
    ],
)
def test_a_layout_gives_its_tasks_and_names_every_other_data_file(tmp_path, names, tasks, unread):
    lay_out(tmp_path, names)
    found = {
        name: " ".join(row.input.split()[0] for row in (*task.train[:1], task.scored[0]))
        for name, task in read(tmp_path, split="dev").items()
    }
    assert list(found.items()) == list(tasks.items())
    assert described(tmp_path).unread == tuple(unread.split())


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("", "has no train file"),
        ("a/train.csv b/data.csv", "b has no train file"),
        ("a/test.csv b/test.csv", "no task to train on"),
        ("a/train.csv a/train.tsv", "Keep one"),
        ("a/train.csv a/test.xlsx", "test.xlsx cannot be read"),
        ("a/train-00000-of-00003.csv", "1 of the 3 parts"),
        ("train.csv a/train.csv", "both task folders and a task's own files"),
        ("a/train/x.csv a/dev/x.csv", "may be a task or a split"),
        ("train/train.csv test/test.csv", "may be a task or a split"),
    ],
)
def test_a_layout_that_is_unclear_is_refused(tmp_path, names, words):
    lay_out(tmp_path, names)
    assert words in fault(tmp_path)


def test_a_file_that_is_named_as_a_split_is_no_longer_unread(tmp_path):
    lay_out(tmp_path, "t/train.csv t/other.csv")
    assert "1 data file that no task reads: t/other.csv" in warnings_of(tmp_path)[0]
    assert warnings_of(tmp_path, f"stream.tasks.t.test={tmp_path / 't' / 'other.csv'}") == []


def test_training_on_a_file_that_is_named_like_a_test_is_warned_of(tmp_path):
    lay_out(tmp_path, "contest.csv rte_test.csv")
    [warning] = warnings_of(tmp_path)
    assert warning.startswith("rte_test is trained on, though its name")
    assert warnings_of(tmp_path, "stream.held_out=[rte_test]") == []


@pytest.mark.parametrize(("values", "is_warned_of"), [("Un chat {}", True), ("wikipedia", False)])
@pytest.mark.parametrize("columns", ["instruction,source,output", "text,subject,label"])
def test_a_source_or_subject_that_changes_with_the_row_is_no_bookkeeping(tmp_path, columns, values, is_warned_of):
    write(tmp_path / "t.csv", columns + "".join(f"\nSay {at},{values.format(at)},x" for at in range(10)))
    unread = f"does not read the column {columns.split(',')[1]}"
    assert any(unread in warning for warning in warnings_of(tmp_path)) == is_warned_of


@pytest.mark.parametrize(
    "cell",
    [
        {"text": np.array(["Lima", "Lima, Peru"], dtype=object), "answer_start": np.array([3, 3], dtype=np.int32)},
        {"text": ["Lima", "Lima, Peru"], "answer_start": [3, 3]},
        np.array(["Lima", "Lima, Peru"]),
        '["Lima", "Lima, Peru"]',
    ],
)
def test_answers_that_were_saved_into_a_cell_are_alternatives(tmp_path, cell):
    rows = pd.DataFrame({"question": [f"q{at}" for at in range(5)], "answers": [cell] * 5})
    write(tmp_path / "t.csv", rows.to_csv(index=False))
    assert {row.references for row in everything(read(tmp_path)["t"])} == {("Lima", "Lima, Peru")}
    write(tmp_path / "t.csv", rows.rename(columns={"answers": "answer"}).to_csv(index=False))
    assert any("look like lists saved as text" in warning for warning in read(tmp_path)["t"].warnings)


def test_a_few_tasks_can_be_taken_from_more_files_than_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("cl_sweep.data.own.stream.MAX_TASKS", 2)
    lay_out(tmp_path, "a.csv b.csv c.csv")
    assert "or list its orders" in fault(tmp_path)
    assert described(tmp_path, orders=["c", "a"]).orders == (("c", "a"),)


def test_folders_with_the_same_rows_keep_their_own_warnings(tmp_path):
    write(tmp_path / "one" / "t" / "train.csv", "text,label,title\na,0,x\nb,1,y\n")
    write(tmp_path / "two" / "t" / "train.csv", "text,label\na,0\nb,1\n")
    runs = [plan(*stream(tmp_path / name))[0] for name in ("one", "two")]
    assert runs[0].hash == runs[1].hash
    assert [len(Sources().load(run.settings, run.checksums)[0].warnings) for run in runs] == [1, 0]


def test_a_dataset_without_a_train_split_is_only_evaluated(tmp_path):
    part = datasets.Dataset.from_dict({"text": ["a", "b"], "label": ["x", "y"]})
    datasets.DatasetDict(validation_matched=part, spare=part).save_to_disk(tmp_path / "saved")
    lay_out(tmp_path, "t/train.csv")
    settings, task = described(tmp_path), read(tmp_path)["saved"]
    assert (settings.orders, settings.held_out, settings.unread) == ((("t",),), ("saved",), ())
    assert (len(task.train), len(task.scored)) == (0, 2) and "never trained on" in " ".join(task.notes)
    assert "does not read its dataset's spare" in task.warnings[0]


def turns(*texts, keys=("role", "content")):
    return [dict(zip(keys, text.split(":"), strict=True)) for text in texts]


CHAT = ("Be kind.", "User: Hi\nAssistant: Hello\nUser: Bye", "See you")
SPOKEN = turns("system:Be kind.", "user:Hi", "assistant:Hello", "user:Bye", "assistant:See you")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": SPOKEN}, CHAT),
        ({"messages": json.dumps(SPOKEN), "id": 3}, CHAT),
        ({"messages": str([*SPOKEN, *turns("user:Wait")])}, CHAT),
        (
            {
                "system": "Be kind.",
                "conversations": turns("human:Hi", "gpt:Hello", "human:Bye", "gpt:See you", keys=("from", "value")),
            },
            CHAT,
        ),
        ({"system": "Be kind.", "instruction": "Bye", "output": "See you", "history": [["Hi", "Hello"]]}, CHAT),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, SPOKEN[2]]}, ("", "Hi", "Hello")),
        ({"prompt": turns("user:Hi"), "completion": turns("assistant:Hello")}, ("", "Hi", "Hello")),
        ({"question": "Is it?", "passage": "It is.", "answer": True}, ("", "It is.\nIs it?", "true")),
        ({"question": "It is. Is it?", "passage": "It is.", "answer": True}, ("", "It is. Is it?", "true")),
        ({"question": "Is it?", "sentence": "It is.", "label": 1, "idx": 0}, ("", "Is it?\nIt is.", "1")),
        (
            {"question": "Who?", "context": "Al ran.", "answers": {"text": ["Al", "he"], "answer_start": [0, 0]}},
            ("", "Al ran.\nWho?", "Al", "he"),
        ),
        ({"instruction": "Who?", "context": "Al ran.", "response": "Al", "category": "qa"}, ("Who?", "Al ran.", "Al")),
        ({"premise": "a", "hypothesis": "b", "label": "no"}, ("", "premise: a\nhypothesis: b", "no")),
    ],
)
def test_a_published_shape(tmp_path, row, expected):
    write(tmp_path / "t" / "train.jsonl", as_lines([row]))
    write(tmp_path / "t" / "test.json", json.dumps(row, indent=1))
    task = read(tmp_path)["t"]
    assert [(item.instruction, item.input, *item.references) for item in everything(task)] == [expected] * 2
    assert task.warnings == ()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (as_lines([{"messages": turns("user:Hi")}]), "row 1: the assistant never answers"),
        (as_lines([{"messages": [*turns("user:Hi", "tool:4"), SPOKEN[2]]}]), "row 1: a turn of 'tool'"),
        (as_lines([{"messages": [{"role": "user", "content": [{"image": "a.png"}]}]}]), "Keep only text"),
        (as_lines([{"messages": "Hi"}]), "should be a list of turns"),
        (
            '{"input": "a", "output": "b", "input": "c"}',
            "line 1 on, is not valid JSON: an object has the key 'input' twice",
        ),
    ],
)
def test_a_row_that_cannot_be_read_whole_is_refused(tmp_path, content, words):
    write(tmp_path / "t" / "train.jsonl", content)
    assert words in fault(tmp_path)


def test_a_key_is_used_or_named_wherever_it_first_appears(tmp_path):
    rows = [{"id": at, "input": f"q{at}", "output": "a", "blank": ""} for at in range(4)]
    rows[2] |= {"history": [["Hi", "Hello"]]}
    write(tmp_path / "t" / "train.jsonl", as_lines([*rows[:3], rows[3] | {"late": "x"}]))
    write(tmp_path / "t" / "test.jsonl", as_lines([rows[0] | {"later": "x"}]))
    task = read(tmp_path)["t"]
    assert {row.input for row in task.train} == {"q0", "q1", "User: Hi\nAssistant: Hello\nUser: q2", "q3"}
    assert "reads input/output/history (not id, late, later)" in " ".join(task.notes)
    assert "does not read the columns late, later." in task.warnings[0]
    assert "does not read the columns history, late" in read(tmp_path, input="input")["t"].warnings[0]
    assert read(tmp_path, template="{input}")["t"].warnings == ()


@pytest.mark.parametrize("key", ["task_prefix", "Instruction", "Definition"])
def test_a_files_own_instruction(tmp_path, key):
    examples = [{"input": "ab", "target": "ba"}, {"input": "cd", "target": "dc"}]
    write(tmp_path / "t" / "train.json", json.dumps({"about": "words", key: "Turn it.\n", "examples": examples}))
    task = read(tmp_path)["t"]
    assert task.instruction == "Turn it." and "t does not read these keys of train.json: about" in task.notes
    write(tmp_path / "t" / "test.json", json.dumps({key: "Spell it.", "examples": examples}))
    assert f"has another '{key.lower()}' in test.json" in read(tmp_path)["t"].warnings[0]
    task = read(tmp_path, instruction="Mine.")["t"]
    assert (task.instruction, task.warnings) == ("Mine.", ())


def test_a_row_with_too_few_cells_is_refused_and_plain_quotes_put_it_right(tmp_path):
    path = write(tmp_path / "t" / "train.tsv", 'a\tb\tlabel\tkind\nx\ty\tno\tweb\n"Go\tnow"\tyes\tweb\n')
    message = fault(tmp_path, template="{a}|{b}")
    assert f"{path}, row 3" in message and "3 cells" in message and "stream.quotes=false" in message
    task = read(tmp_path, template="{a}|{b}", quotes=False)["t"]
    assert (task.labels, everything(task)[1].input) == (("no", "yes"), '"Go|now"')


BARE = '"Is 0, or 2, even?",0,2\n0,1,2\nlast,,1\n'


@pytest.mark.parametrize(
    "content",
    [
        BARE,
        "\ufeff\r\n" + BARE.replace("\n", ",\r\n"),
        "0,1,2\n" + BARE,
        ',0,1,2\n0,"Is 0, or 2, even?",0,2\n1,0,1,2\n2,last,,1\n',
        "Text,other,Label\n" + BARE,
    ],
)
def test_columns_by_position(tmp_path, content):
    write(tmp_path / "t" / "train.csv", content)
    task = read(tmp_path, input=0, output=2)["t"]
    expected = [("Is 0, or 2, even?", "2"), ("0", "2"), ("last", "1")]
    assert [(row.input, *row.references) for row in everything(task)] == expected
    assert everything(read(tmp_path, template="{1}/{0}", output=2)["t"])[1].input == "1/0"


def test_what_is_doubtful_without_a_header_is_said(tmp_path):
    path = write(tmp_path / "t" / "train.csv", "a, b;1\nc, d;0\n")
    assert "its position, from 0" in fault(tmp_path)
    assert "at commas or at another separator" in fault(tmp_path, input=0, output=1)
    assert everything(read(tmp_path, input=0, output=1, separator="semicolon")["t"])[0].input == "a, b"
    write(path, "A title\nq,0,2\nr,1,1\ns,2,0\n")  # its second line is no header
    assert "lacks a column" in fault(tmp_path, input=0, output=2)
    write(path, "2019,2020\nup,down\ndown,up\n")
    assert everything(read(tmp_path, input=2019, output=2020)["t"])[0].references == ("down",)
    write(path, "tweet,mood\n" + "".join(f"row {at},{at % 2}\n" for at in range(20)))
    assert "may be a slip" in read(tmp_path, input=0, output=1)["t"].warnings[-1]
    write(path, "".join(f"q{at},up,down,{'AB'[at % 2]}\n" for at in range(6)))
    assert "does not read the columns 1, 2" in read(tmp_path, input=0, output=3)["t"].warnings[0]


@pytest.mark.parametrize("name", ["情感", "crème brûlée"])
def test_a_task_in_any_script_takes_its_own_keys(tmp_path, name):
    write(tmp_path / name / "train.csv", "text,label\na,0\nb,1\n")
    typed = hash_of(*stream(tmp_path), f"stream.tasks.{name}.metric=rouge_l")
    assert typed == hash_of(*stream(tmp_path), "stream.metric=rouge_l") != hash_of(*stream(tmp_path))
    assert reading(tmp_path, name)[0].name == name
