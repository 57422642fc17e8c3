"""A row's own instruction, the limit on decoding, and the token that ends a turn."""

import json
import shutil
from dataclasses import replace

import pytest
from helpers import LEARNS, hash_of, plan, settings_of, write
from own_tasks import as_lines, stream

import cl_sweep
from cl_sweep.data.audit import task_warnings
from cl_sweep.data.encoding import Encoder
from cl_sweep.data.tasks import TextExample, TextTask
from cl_sweep.model.loading import load_tokenizer
from cl_sweep.model.tiny import tiny_folder


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(tiny_folder(settings_of().data.cache), tmp_path / "model")


def task_of(instruction, text, answer="yes", **changes):
    rows = (TextExample("e", text, (answer,), instruction),)
    return replace(TextTask("t", "Do it.", "exact_match", (), train=rows, scored=rows), **changes)


@pytest.mark.parametrize(
    ("text", "changes", "prompt"),
    [
        ("", {}, "Do it.\nabcfgh\n\nAnswer:"),
        ("123456", {}, "Do it.\nabc\n456\nAnswer:"),
        ("12", {"cut": "left"}, "Do it.\nefgh\n12\nAnswer:"),
        ("12", {"cut": "right"}, "Do it.\nabcdef\n\nAnswer:"),
        ("123456", {"template": "<{input}> {instruction}!"}, "<123> Do it.\nfgh!"),
    ],
)
def test_a_rows_instruction_is_cut_with_its_input(model, text, changes, prompt):
    tokenizer = load_tokenizer(model)
    [item] = Encoder(tokenizer, 6, 8, None).encode_task(task_of("abcdefgh", text, **changes)).train
    assert (tokenizer.decode(item.prompt), item.tokens_cut) == (prompt, 2 + len(text))
    assert item.shared < len(item.prompt)


def test_the_decoding_limit_follows_a_tasks_answers_within_the_context(model):
    def rows(*lengths):
        return tuple(TextExample(str(length), "Q", ("a" * (length - 1),)) for length in lengths)  # and a space

    def limits(train, scored, context=None, **changes):
        encoder = Encoder(load_tokenizer(model), 24, 10, context)
        encoder.fits_answers = True
        task = encoder.encode_task(task_of("", "", train=rows(*train), scored=rows(*scored), **changes))
        return [{row.max_new_tokens for row in part} for part in (task.train, task.scored)]

    assert limits([3, 10], [10]) == limits([3, 30], [40], metric="choice") == [{10}, {10}]
    assert limits([3, 20], [5]) == [{22}, {22}]
    assert limits([3], [5, 40]) == [{10}, {42}]  # the evaluated answers have no say in a probe's limit
    assert limits([3], [40], context=len("Do it.\nQ\nAnswer:") + 41) == [{10}, {41}]


@pytest.mark.parametrize(("answer", "is_new"), [("word " * 3, False), ("word " * 9, True)])
def test_long_answers_make_a_new_run_without_a_warning_unless_the_limit_is_typed(study, tmp_path, answer, is_new):
    rows = [{"input": f"row {at}", "output": f"{answer}{at}"} for at in range(40)]
    write(tmp_path / "tasks" / "t" / "train.jsonl", as_lines(rows))
    own = (
        "stream=files",
        f"stream.path={tmp_path / 'tasks'}",
        "stream.tasks.t.metric=rouge_l",
        "method=none",
        "train.limit=4",
    )
    assert (hash_of(*own) != hash_of(*own, "eval.max_new_tokens=32")) == is_new
    assert not study.run(*own).result["warnings"]
    assert bool(study.run(*own, "eval.max_new_tokens=32", "study=typed").result["warnings"]) == is_new


def test_only_a_run_that_cuts_a_rows_instruction_is_marked_in_its_identity(tmp_path):
    write(
        tmp_path / "own" / "train.jsonl",
        as_lines({"instruction": "12345", "input": f"é{at}", "output": "a"} for at in range(5)),
    )
    write(tmp_path / "plain" / "train.jsonl", as_lines({"input": f"12345678{at}", "output": "a"} for at in range(5)))
    marked = [
        [name for name, checksums in run.checksums.items() if "cuts_instructions" in checksums]
        for run in plan(*stream(tmp_path), "data.max_input_tokens=7,8,99")
    ]
    assert marked == [["own"], [], []]


def chatty(model, turn_end):
    """The byte 0x7f, which no test's text holds, becomes the added token <|end|>."""
    rules = json.loads((model / "tokenizer.json").read_text())
    vocabulary = rules["model"]["vocab"]
    vocabulary["<|end|>"] = vocabulary.pop("\u0121")
    rules["added_tokens"].insert(0, rules["added_tokens"][0] | {"id": vocabulary["<|end|>"], "content": "<|end|>"})
    write(model / "tokenizer.json", json.dumps(rules))
    turns = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}" + turn_end + "{% endfor %}"
    write(model / "chat_template.jinja", turns + "{% if add_generation_prompt %}a:{% endif %}")
    return f"model.path={model}", "model.chat_template=true"


@pytest.mark.parametrize(
    ("turn_end", "stop"),
    [
        ("<|end|>\n", "<|end|>"),
        (" <|end|>\n<|endoftext|>", " <|end|>"),
        (" <|endoftext|>", " <|endoftext|>"),
        ("\n\n", "<|endoftext|>"),
    ],
)
def test_an_answer_ends_as_the_chat_template_ends_a_turn(model, turn_end, stop):
    [run] = plan(*chatty(model, turn_end))
    tokenizer = load_tokenizer(model)
    for chat, expected in ((True, f"yes{stop}"), (False, " yes<|endoftext|>")):
        [item] = Encoder(tokenizer, 9, 8, None, chat).encode_task(task_of("", "x")).train
        assert tokenizer.decode(item.answer) == expected
    assert ("own_turn_end" in run.identity["model"]) == (stop.strip() != "<|endoftext|>")
    assert hash_of(f"model.path={model}") != run.hash


def test_a_run_and_its_loaded_model_stop_decoding_at_the_end_of_the_turn(study, model, tmp_path):
    write(tmp_path / "tasks" / "t" / "train.jsonl", as_lines({"input": f"q{at}", "output": "k"} for at in range(60)))
    own = (*stream(tmp_path / "tasks"), "stream.instruction=", "stream.metric=rouge_l", "method=none")
    run = study.run(*LEARNS, *own, *chatty(model, "<|end|>"), "eval.max_new_tokens=6")
    assert {row["output"] for row in run.predictions["after-01/01-t.jsonl"]} == {"k"}
    assert cl_sweep.load_model(run.path).generate(["q1"]) == ["k"]


def test_a_benchmark_is_warned_of_only_from_a_twentieth_of_its_rows():
    task = replace(task_of("", "x"), scored=task_of("", "x").scored * 100)
    counts = [len(list(task_warnings(replace(task, scored_in_train=rows), None, settings_of()))) for rows in (4, 5)]
    assert counts == [0, 1]
