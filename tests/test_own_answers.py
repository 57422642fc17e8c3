"""stream=files: the metric, the labels and the split that a task gets, and the warnings where they may mislead."""

import json
import unicodedata

import pytest
from helpers import QUICK, settings_of, write
from own_tasks import as_lines, described, everything, fault, read, reading, stream, warnings_of

from cl_sweep.cli import main
from cl_sweep.errors import UserError
from cl_sweep.metrics import score_answer


def answered(root, answers, *, test=None, inputs=None, **keys):
    for name, part in (("train", answers), ("test", test)):
        if part:
            rows = [{"input": inputs[at] if inputs else f"{name} {at}", "output": it} for at, it in enumerate(part)]
            write(root / "t" / f"{name}.jsonl", as_lines(rows))
    return reading(root, **keys)


def score(task, output, row=0):
    return score_answer(task.metric, output, task.scored[row].references)


@pytest.mark.parametrize(
    ("pattern", "metric", "right", "wrong"),
    [
        ("Two boxes of {0} pens make\n#### {0}", "final_number", "it is 7", "Two boxes of 7 pens make\n#### 8"),
        ("Add up the {0} rows. The answer is: {0}", "final_number", "7.0", "Add up the 7 rows. The answer is: 70"),
        ("Halve it, which gives $\\boxed{{{0}}}$.", "final_number", "7", "Halve it, which gives $\\boxed{8}$."),
        ("{1}\nFrogs lay {0} eggs in water.", "choice", "D", "A\nFrogs lay 7 eggs in water."),
        ("({1}) since frogs lay {0} eggs", "choice", "D.", "(B) since frogs lay 7 eggs"),
        ("{1} because frogs lay {0} eggs", "choice", "d", "C because frogs lay 7 eggs"),
        ("[-{0}, {0}]", "exact_match", "[-7, 7]", "[7, -7]"),
        ("{0}.0", "final_number", "7", "70"),
        ("{0}.50", "final_number", "7.5", "7"),
    ],
)
def test_the_chosen_metric_tells_a_right_answer_from_a_wrong_one(tmp_path, pattern, metric, right, wrong):
    answers = [pattern.format(at, "ABCD"[at % 4]) for at in range(12)]
    task, _ = answered(tmp_path, answers, test=[answers[7]])
    assert (task.metric, score(task, right), score(task, wrong), task.warnings) == (metric, 100, 0, ())
    assert "stream.tasks.t.metric= changes that" in " ".join(task.notes)


@pytest.mark.parametrize("letters", ["ABCDEFGHIJ", "abcd"])
@pytest.mark.parametrize("pattern", ["({}) as frogs lay {} eggs", "{}. Frogs lay {} eggs"])
def test_ten_options_and_small_letters_are_choices_too(tmp_path, pattern, letters):
    task, _ = answered(tmp_path, [pattern.format(letter, at) for at, letter in enumerate(letters * 3)])
    assert task.metric == "choice"


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("return x[{0}] - y", "blind to the signs"),
        ("the root is -{0} or so", "blind to the signs"),
        ("Frogs lay {0} eggs, so the answer is (B).", "seem to hold a result"),
        ("Three bags and two more make {0}.", "seem to hold a result"),
        ("The answer is B. BECAUSE: {0} frogs" + " lay eggs in water" * 30, "seem to hold a result"),
        ("A dog with {0} spots runs by", None),
        ("I saw {0} of them, well-fed (and glad)", None),
    ],
)
def test_rouge_is_warned_of_where_it_would_forgive_a_wrong_answer(tmp_path, pattern, words):
    answers = [pattern.format(at) for at in range(10)]
    task, _ = answered(tmp_path, answers)
    assert task.metric == "rouge_l_unicode"
    assert [words in warning for warning in task.warnings] == ([True] if words else [])
    assert reading(tmp_path, metric="rouge_l")[0].warnings == ()


def test_rouge_is_warned_of_where_the_input_itself_would_get_100(tmp_path):
    inputs = [f"well {at} is dry is it not" for at in range(10)]
    task, _ = answered(tmp_path, [f"Well {at} is dry, is it not?" for at in range(10)], inputs=inputs)
    assert score(task, task.scored[0].input) == 100 and "blind to" in task.warnings[0]


CAFE = "café"


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        (["1", "0.0", "1.0", "0", "1.00", "0"], ["1", "0", "1", "0", "1", "0"]),
        (["1.000e+00", "0.000e+00", "1E+01"] * 2, ["1", "0", "10"] * 2),
        (["2.50", "10.0", "2.5", "10.0"], ["2.5", "10", "2.5", "10"]),
        (["yes", "No", "YES", "no", "yes", "no"], ["yes", "no", "yes", "no", "yes", "no"]),
        ([unicodedata.normalize("NFD", CAFE), "tea", CAFE, "tea"], [CAFE, "tea", CAFE, "tea"]),
    ],
)
@pytest.mark.parametrize("where", ["train", "test", "both"])
def test_answers_that_score_alike_are_the_clean_files_label(tmp_path, typed, clean, where):
    train, test = (typed if where in (split, "both") else clean for split in ("train", "test"))
    task, checksums = answered(tmp_path / "typed", train, test=test)
    expected, clean_checksums = answered(tmp_path / "clean", clean, test=clean)
    assert task.labels == tuple(sorted(set(clean))) and task.instruction == expected.instruction
    assert [row.references[0] for row in task.scored] == clean and checksums == clean_checksums
    assert "metric=identical keeps" in " ".join(task.notes)


def test_labels_are_joined_only_as_far_as_the_metric_joins_them(tmp_path):
    answers = ["7", "007", "7.0", "70", "ok", "OK", "ok", "ok."] * 2
    assert answered(tmp_path, answers)[0].labels == ("007", "7", "70", "ok", "ok.")
    assert reading(tmp_path, normalize="punctuation")[0].labels == ("007", "7", "70", "ok")
    for task, _ in (reading(tmp_path, metric="identical"), reading(tmp_path, normalize="none")):
        assert task.labels == tuple(sorted(set(answers)))


def test_a_number_with_leading_zeros_is_not_matched_by_its_value(tmp_path):
    task, _ = answered(tmp_path, ["007", *(f"{at}.0" for at in range(20))], test=["007", "3.0"])
    assert [score(task, "7"), score(task, "007"), score(task, "3", row=1)] == [0, 100, 100]


def test_a_label_that_train_lacks_is_warned_of_without_quoting_it(tmp_path):
    task, _ = answered(tmp_path, ["yes", "no"] * 2, test=["Yes", "private"])
    assert task.warnings == ("t has 1 label in test that train lacks.",)


@pytest.mark.parametrize("answers", [["0", "1", "0", "1", "NaN"] * 2, ["yes", "no"] * 8 + ["no."]])
def test_a_missing_value_among_numbers_and_a_label_of_one_row_are_warned_of(tmp_path, answers):
    [warning] = answered(tmp_path, answers)[0].warnings
    assert "1 label that may be a slip" in warning


def copies(root):
    """Twenty inputs, three times each, and not always typed alike."""
    inputs = [spelling.format(at) for at in range(20) for spelling in ("case {}", "case {}", "Case  {}")]
    answered(root, [str(at // 3 % 2) for at in range(60)], inputs=inputs)


def numbers(rows):
    return {row.input.split()[1] for row in rows}


def test_copies_of_an_input_stay_on_one_side_of_the_split_and_of_the_holdout(tmp_path):
    copies(tmp_path)
    task, _ = reading(tmp_path, holdout=9)
    assert [len(part) for part in (task.train, task.scored, task.holdout)] == [39, 12, 9]
    assert [len(numbers(part)) for part in (task.train, task.scored, task.holdout)] == [13, 4, 3]
    assert len(numbers(everything(task) + task.holdout)) == 20 and task.scored_in_train == 0


def test_an_input_with_more_copies_than_the_split_has_room_for_is_trained_on(tmp_path):
    task, _ = answered(tmp_path, ["a"] * 20, inputs=["common 0"] * 17 + ["rare 1", "rare 2", "rare 3"])
    assert (numbers(task.train), numbers(task.scored)) == ({"0"}, {"1", "2", "3"})


def test_a_test_file_that_repeats_train_is_warned_of(tmp_path):
    answered(tmp_path, ["a", "b"] * 2, test=["a", "b"], inputs=["w", "x", "y", "z"])
    assert warnings_of(tmp_path)[0].startswith("t has 2 of its 2 evaluated inputs among its train rows")


QUESTIONS = [(f"Which is thing {at}?", [f"cup {at}", "it's a pen", "hat"], at % 3) for at in range(6)]


def quiz(root, make_row, **keys):
    write(root / "t" / "train.jsonl", as_lines(make_row(*question) for question in QUESTIONS))
    return read(root, **keys)["t"]


@pytest.mark.parametrize(
    "make_row",
    [
        lambda text, choices, at: {"question": text, "choices": choices, "answer": at},
        lambda text, choices, at: {"question": text, "options": choices, "answer": str(at + 1)},
        lambda text, choices, at: {"question": text, "options": str(choices), "answer": float(at)},
        lambda text, choices, at: {"question": text, "options": f"[{' '.join(map(repr, choices))}]", "answer": at},
        lambda text, choices, at: {"question": text, "choices": json.dumps(choices), "answer": "ABC"[at]},
        lambda text, choices, at: {
            "question": text,
            "options": dict(zip("xyz", choices, strict=True)),
            "answer": "xyz"[at],
        },
        lambda text, choices, at: {
            "question": text,
            "choices": {"text": choices, "label": [1, 2, 3]},
            "answerKey": at + 1,
        },
        lambda text, choices, at: {"question": text, **dict(zip("ABCD", [*choices, ""], strict=True)), "answer": at},
        lambda text, choices, at: {"ctx": text, "endings": choices, "label": at},
        lambda text, choices, at: {
            "prompt": "{}\nA. {}\nB. {}\nC. {}".format(text, *choices),
            "choices": choices,
            "answer": at,
        },
    ],
)
def test_choices_reach_the_prompt_and_the_answer_is_its_letter(tmp_path, make_row):
    task = quiz(tmp_path, make_row)
    assert [(row.input, *row.references) for row in everything(task)] == [
        (f"{text}\nA. {choices[0]}\nB. it's a pen\nC. hat", "ABC"[at]) for text, choices, at in QUESTIONS
    ]
    assert (task.metric, task.labels, task.warnings) == ("exact_match", ("A", "B", "C"), ())


def test_a_template_takes_choices_and_other_lists(tmp_path):
    task = quiz(
        tmp_path,
        lambda text, choices, at: {"facts": ["one", "two"], "q": text, "choices": choices, "answer": at},
        template="{facts}\n{choices}\n{q}",
    )
    row = everything(task)[1]
    assert (row.input, row.references) == ("one\ntwo\nA. cup 1\nB. it's a pen\nC. hat\nWhich is thing 1?", ("B",))


def test_a_choice_given_by_its_text_is_matched_exactly(tmp_path):
    task = quiz(tmp_path, lambda text, choices, at: {"question": text, "choices": choices, "answer": choices[0]})
    assert (task.metric, everything(task)[2].references) == ("exact_match", ("cup 2",))


def test_an_answer_that_names_no_choice(tmp_path):
    task = quiz(tmp_path, lambda text, choices, at: {"question": text, "choices": choices, "answer": "ABX"[at]})
    assert task.warnings == ("t names no choice by letter, index or text in 2 answers.",)
    with pytest.raises(UserError, match="row 3: 'n/a' is no index of a choice"):
        quiz(tmp_path, lambda text, choices, at: {"question": text, "choices": choices, "answer": [0, 1, "n/a"][at]})


def test_big_benchs_scores_do_not_give_the_answer_away_by_its_place(tmp_path):
    task = quiz(tmp_path, lambda text, choices, at: {"input": text, "target_scores": {choices[at]: 1, "egg": 0}})
    assert [(row.input.partition("\n")[2], *row.references) for row in everything(task)[:2]] == [
        ("A. cup 0\nB. egg", "A"),
        ("A. egg\nB. it's a pen", "B"),
    ]


def test_an_index_that_can_be_read_in_two_ways_is_not_guessed_in_silence(tmp_path):
    def answers(**keys):
        return [row.references[0] for row in everything(read(tmp_path, **keys)["t"])[:2]]

    quiz(tmp_path, lambda text, _, at: {"question": text, "choices": [2, 0, 1], "answer": at}, choice_answer="text")
    assert "choice_answer to from_0 or text" in fault(tmp_path)
    assert (answers(choice_answer="text"), answers(choice_answer="from_0")) == (["0", "1"], ["A", "B"])
    assert "row 1: '0' is no index of a choice" in fault(tmp_path, choice_answer="from_1")

    task = quiz(tmp_path, lambda text, choices, at: {"question": text, "choices": choices, "answer": 1 + at % 2})
    assert "from 0, as they are read, or from 1" in task.warnings[0]
    assert (answers(), answers(choice_answer="from_1")) == (["B", "C"], ["A", "B"])


def test_a_run_gives_inspects_warnings_and_they_reach_the_tables(study, tmp_path, capsys):
    root = tmp_path / "tasks"
    rows = [{"input": f"q{at}", "output": f"x{at} = {'y + ' * 10}1", "hint": "h"} for at in range(6)]
    write(root / "t" / "train.jsonl", as_lines(rows))
    write(root / "t" / "dev.jsonl", as_lines(rows[:2]))
    write(root / "t" / "more.csv", "input,output\na,b\n")
    settings = [*stream(root), "eval.max_new_tokens=32"]
    warnings = study.run(*settings, "method=none").result["warnings"]
    said = capsys.readouterr().out
    kinds = ["no task reads: t/more.csv", "column hint", "blind to", "among its train rows", "max_new_tokens=47 fits"]
    assert len(warnings) == len(kinds) and all(kind in text for kind, text in zip(kinds, warnings, strict=True))
    assert [said.count(warning) for warning in warnings] == [1] * len(kinds)
    for command in (["inspect", *QUICK, *settings], ["tables", str(study.output_dir)]):
        assert main(command) == 0
        shown = " ".join(capsys.readouterr().out.split())
        assert [warning for warning in warnings if warning not in shown] == []


def test_a_finished_run_gains_a_warning_that_arises_later(study, tmp_path):
    root = tmp_path / "tasks"
    write(root / "t" / "train.jsonl", as_lines({"input": f"q{at}", "output": "x"} for at in range(6)))
    run = study.run(*stream(root), "method=none")
    before = run.result
    write(root / "t" / "more.csv", "input,output\na,b\n")
    for _ in range(2):
        assert study.sweep(*stream(root), "method=none") == []
        after = run.result
        [warning] = after["warnings"]
        assert "no task reads: t/more.csv" in warning and after | {"warnings": []} == before


def test_long_texts_in_a_column_of_labels_are_free_text(tmp_path):
    for name, pattern in (("long", "the story number {} ends well for all"), ("short", "lost card {}")):
        rows = [{"text": f"row {at}", "label": pattern.format(at)} for at in range(300)]
        write(tmp_path / name / "train.jsonl", as_lines(rows))
    assert {name: task.metric for name, task in read(tmp_path).items()} == {
        "long": "rouge_l_unicode",
        "short": "exact_match",
    }


@pytest.mark.parametrize(("count", "is_odd"), [(2, True), (30, False)])
def test_a_rare_label_of_minus_one_is_warned_of(tmp_path, count, is_odd):
    task, _ = answered(tmp_path, ["0", "1"] * 50 + ["-1"] * count, test=["0"])
    assert any("a rare -1" in warning for warning in task.warnings) == is_odd


def test_a_json_object_of_columns_reads_as_its_rows(tmp_path):
    rows = [{"text": f"row {at}", "label": at % 2} for at in range(10)]
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    write(tmp_path / "rows" / "t" / "train.json", json.dumps(rows))
    path = write(tmp_path / "columns" / "t" / "train.json", json.dumps(columns))
    assert reading(tmp_path / "columns")[1] == reading(tmp_path / "rows")[1]
    write(path, json.dumps(columns | {"label": [0, 1]}))
    assert "differ in length" in fault(tmp_path / "columns")


def test_one_file_with_several_splits_is_refused(tmp_path):
    def lines(*splits):
        return as_lines(
            {"text": f"{split} {at}", "label": at % 2, "split": split} for split in splits for at in range(6)
        )

    write(tmp_path / "t" / "train.jsonl", lines("train", "Validation"))
    assert "mixes splits in its column 'split'" in fault(tmp_path)
    write(tmp_path / "t" / "test.jsonl", lines("test"))
    assert len(read(tmp_path)["t"].train) == 12
    write(tmp_path / "raw" / "t.jsonl", lines("train", "test"))
    assert "mixes splits" in fault(tmp_path / "raw", metric="perplexity")


@pytest.mark.parametrize("pattern", ["t_{}set.jsonl", "t/{}-00000-of-00001-a09b74b3ef9c3b56.jsonl"])
def test_more_names_of_split_files(tmp_path, pattern):
    for split, count in (("train", 6), ("test", 2)):
        rows = [{"text": f"{split} {at}", "label": at % 2} for at in range(count)]
        write(tmp_path / pattern.format(split), as_lines(rows))
    assert {name: (len(task.train), len(task.scored)) for name, task in read(tmp_path).items()} == {"t": (6, 2)}


def test_raw_text_named_like_a_note_is_not_dropped_in_silence(tmp_path):
    for name in ("law", "notes", "README"):
        write(tmp_path / f"{name}.txt", "Some text.")
    assert list(described(tmp_path, metric="perplexity").unread) == ["notes.txt"]


@pytest.mark.parametrize(
    ("typed", "epochs"), [("seed=1", [3, 5]), ("train.epochs=8", [8, 8]), ("stream.epochs.a=7", [7, 5])]
)
def test_typed_epochs_go_before_those_of_the_streams_file(tmp_path, typed, epochs):
    for name in "ab":
        write(tmp_path / "tasks" / f"{name}.csv", "text,label\n")
    settings = settings_of(*stream(write(tmp_path / "s.yaml", "path: tasks\nepochs: {a: 3, b: 5}\n")), typed)
    assert [settings.train_for(name).epochs for name in "ab"] == epochs
