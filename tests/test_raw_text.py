"""Tasks of raw text: their documents, windows and perplexity."""

import math
import random
from dataclasses import replace

import pandas as pd
import pytest
import torch
from helpers import Study, advance_to, plan, refusal, runner_for, settings_of, write
from interruptions import run_in_pieces
from own_tasks import as_lines, described, fault, read, reading, stream
from peft import PeftModel
from tokenizers_made_up import tokenizer_of
from transformers import AutoModelForCausalLM

from cl_sweep.cli import main
from cl_sweep.data.encoding import Encoder
from cl_sweep.data.own.task import read_task
from cl_sweep.data.tasks import Selection
from cl_sweep.errors import Diverged, UserError
from cl_sweep.model.loading import load_tokenizer
from cl_sweep.model.tiny import tiny_folder

RAW = {"metric": "perplexity"}


def prose(seed, words=60):
    return " ".join(random.Random(seed).choices(["good", "bad", "Why?", "yes.\n", "Do", "it", "so", "42"], k=words))


DOCUMENTS = [prose(seed, 20 + seed) for seed in range(10)]
ROWS = as_lines({"text": text} for text in DOCUMENTS)


@pytest.fixture
def tokenizer():
    return load_tokenizer(tiny_folder(settings_of().data.cache))


def texts(rows):
    return sorted(row.input for row in rows)


def test_files_rows_and_folders_give_the_same_documents(tmp_path):
    table = pd.DataFrame({"id": range(11), "Text": [*DOCUMENTS, " "]})
    write(tmp_path / "a/t.jsonl", ROWS)
    write(tmp_path / "b/t/train.csv", table.to_csv(index=False))
    write(tmp_path / "c/t.parquet", table.to_parquet())
    for at, text in enumerate(DOCUMENTS):
        write(tmp_path / f"d/t/note-{at}{'_training' * (at == 3)}.txt", text.replace("\n", "\r\n"), "utf-8-sig")
    write(tmp_path / "d/t/README.txt", "No document.")
    found = [reading(tmp_path / folder, **RAW) for folder in "abcd"]
    for task, checksums in found:
        assert texts(task.train + task.scored) == sorted(DOCUMENTS) and len(task.scored) == 2
        assert checksums == found[0][1] and not task.warnings


def test_a_split_may_be_a_folder(tmp_path):
    for at, text in enumerate(DOCUMENTS):
        write(tmp_path / f"law/{'test' if at < 3 else 'train'}/{at}.txt", text)
    for keys in ("path: law", "train: law/train, test: law/test"):
        task = read(write(tmp_path / "s.yaml", f"tasks: {{t: {{{keys}, metric: perplexity}}}}"))["t"]
        assert (texts(task.scored), texts(task.train)) == (sorted(DOCUMENTS[:3]), sorted(DOCUMENTS[3:]))


@pytest.mark.parametrize(
    ("name", "content"), [("t.jsonl", ROWS), ("t.txt", "Some prose.\n"), ("t.txt", '"So," I said.'), ("t/a.txt", "A")]
)
def test_raw_text_is_never_guessed_but_the_error_names_the_way(tmp_path, name, content):
    write(tmp_path / name, content)
    assert "metric=perplexity" in fault(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.txt", " \n", "has no text"),
        ("t.txt", "Short.", "too little text"),
        ("t.txt", prose(0).encode("utf-16-le"), "not plain text"),
        ("t.jsonl", '{"text": ["a"]}', "not plain text"),
        ("t.jsonl", '{"body": "a"}', "needs text"),
    ],
)
def test_bad_text_is_refused(tmp_path, name, content, message):
    write(tmp_path / name, content)
    assert message in fault(tmp_path, **RAW)


def test_rows_with_answers_are_warned_of(tmp_path):
    write(tmp_path / "t.jsonl", as_lines({"text": text, "label": "a"} for text in DOCUMENTS))
    assert "seem to have answers" in read(tmp_path, **RAW)["t"].warnings[0]


@pytest.mark.parametrize("kind", ["gpt2", "sentencepiece"])
@pytest.mark.parametrize("chat", [False, True])
def test_each_token_is_predicted_once_and_eos_only_at_the_end(tmp_path, kind, chat):
    write(tmp_path / "t.txt", text := f"{prose(0)} </s> {prose(1, 200)}")
    task, tokenizer = reading(tmp_path, holdout=50, **RAW)[0], tokenizer_of(kind)
    tokenizer.chat_template = "{% for it in messages %}<|turn|>{{ it.content }}<|done|>{% endfor %}"
    encoded = Encoder(tokenizer, 16, 4, context=16, chat=chat).encode_task(task)
    assert task.train[0].input + task.holdout[0].input + task.scored[0].input == text
    for part in ("train", "holdout", "scored"):
        windows, ids = getattr(encoded, part), tokenizer(getattr(task, part)[0].input, split_special_tokens=True)
        expected = ids["input_ids"] + [tokenizer.eos_token_id] * (part == "scored")
        assert sum((row.answer for row in windows), windows[0].prompt) == tuple(expected)
        assert {row.length for row in windows[1:-1]} == {16}
        bos = (tokenizer.bos_token_id,) * (kind == "sentencepiece")
        assert [row.prompt for row in windows[1:]] == [(*bos, row.answer[-1]) for row in windows[:-1]]


@pytest.mark.parametrize("scores_holdout", [False, True])
def test_limits_count_windows_and_no_document_is_on_two_sides(tmp_path, tokenizer, scores_holdout):
    write(tmp_path / "t.jsonl", ROWS * 2)
    selection = Selection(train_limit=20, holdout=6, eval_limit=3, scores_holdout=scores_holdout)
    task, _ = read_task("t", described(tmp_path, **RAW).tasks["t"], "test", None, selection)
    encoded = Encoder(tokenizer, 8, 4, None).encode_task(task)
    assert [len(encoded.train), len(encoded.scored), len(encoded.holdout)] == [20, 3, 6]
    assert set(texts(task.train)).isdisjoint(texts(task.scored + task.holdout))


def test_what_cannot_work_is_refused(tmp_path, tokenizer):
    write(tmp_path / "t.jsonl", ROWS)
    task = read(tmp_path, **RAW)["t"]
    with pytest.raises(UserError, match="not T5"):
        Encoder(tokenizer, 8, 4, None, has_encoder=True).encode_task(task)
    with pytest.raises(UserError, match=r"higher data\.max_input_tokens"):
        Encoder(tokenizer, 1, 4, None).encode_task(task)
    encoded = Encoder(tokenizer, 8, 4, None).encode_task(task)
    with pytest.raises(UserError, match="t is raw text"):
        encoded.encode("input", "answer")
    with pytest.raises(UserError, match="t is raw text"):
        encoded.train[0].short_input(10)
    with pytest.raises(Diverged):
        replace(encoded, scored=encoded.scored[:1]).evaluate({0: math.nan})


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Raw text, an ordinary task, and held-out raw text."""
    root = tmp_path_factory.mktemp("mixed")
    write(root / "a.jsonl", ROWS)
    write(root / "b.jsonl", as_lines({"input": f"n{at}", "output": "xy"[at % 2]} for at in range(12)))
    write(root / "c.txt", prose(20, 70))
    raw = (f"stream.tasks.{name}.metric=perplexity" for name in "ac")
    return *stream(root), *raw, "stream.held_out=[c]", "train.epochs=1", "eval.limit=7", "compute.score_tokens=72"


@pytest.fixture(scope="module")
def finished(mixed, tmp_path_factory):
    study = Study(tmp_path_factory.mktemp("outputs"))
    runs = study.sweep(*mixed, "method=none,baseline", "seed=1,2")
    return study, {(run.result["method"], run.result["seed"]): run for run in runs}


def test_perplexity_is_that_of_transformers(finished, mixed, study):
    run, runner = finished[1]["baseline", 1], runner_for(study, *mixed)
    backbone = AutoModelForCausalLM.from_pretrained(tiny_folder(settings_of().data.cache))

    @torch.no_grad()
    def perplexity(model, task):
        ids = [torch.tensor(row.prompt + row.answer) for row in task.scored]
        labels = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=-100)
        return pytest.approx(model(input_ids=labels.clamp(min=0), labels=labels).loss.exp().item(), rel=1e-4)

    result, (a, _, c) = run.result, runner.tasks
    assert len({row.length for row in c.scored}) > 1
    assert result["perplexity"]["c"][0] == perplexity(backbone, c)
    trained = PeftModel.from_pretrained(backbone, run.path / "adapter")
    assert [result["perplexity"][name][-1] for name in "ac"] == [perplexity(trained, task) for task in (a, c)]
    assert result["perplexity"]["a"][0] is None and 100 / result["scores"][-1][0] == perplexity(trained, a)
    assert (result["data"]["a"]["train"], result["data"]["a"]["scored"], result["warnings"]) == (16, 7, [])


def test_resuming_and_a_shared_first_task_change_nothing(finished, mixed, study, monkeypatch):
    [shared] = [run for (_, seed), run in finished[1].items() if seed == 1 and run.reused][:1]
    arguments = *mixed, f"method={shared.result['method']}", "seed=1", "compute.reuse_first_task=false"
    assert run_in_pieces(study, monkeypatch, arguments, 7).essence() == shared.essence()


def test_tables_show_perplexity_also_when_rescored_or_exported(finished, tmp_path):
    study, runs = finished
    assert main(["export", str(study.output_dir / "default"), str(tmp_path / "public")]) == 0
    expected = sum(runs["baseline", seed].result["perplexity"]["a"][-1] for seed in (1, 2)) / 2
    for at, inputs in enumerate(
        [[study.output_dir, "--metric", "token_f1"], [tmp_path / "public"], [study.output_dir]]
    ):
        out = tmp_path / str(at)
        assert main(["tables", *map(str, inputs), "--baseline", "none", "--out", str(out)]) == 0
        rows = pd.read_csv(out / "perplexity.csv").set_index("method")
        assert rows["perplexity on a"][runs["baseline", 1].result["label"]] == pytest.approx(expected, rel=1e-4)
    assert pd.read_csv(out / "variance.csv")["variance_examples"][0] > 0


def test_the_perf_cue_reads_100_over_perplexity(mixed, study):
    runner = advance_to(runner_for(study, *mixed, "method=gate", "cue=perf"), 1)
    probes = runner.prober.probes
    assert len(probes) == 8 and not set(probes) & set(runner.memory)
    loss = runner.learner.gradient(probes, dropout_seed=None)[0].item()
    assert runner.prober.measure().score == pytest.approx(math.exp(-loss), rel=1e-4)
    with pytest.raises(UserError, match="a is raw text"):
        runner.model.generate(probes)


@pytest.mark.parametrize("method", ["ssr", "sapt", "ewc+sdft", "gainlora"])
def test_a_method_that_writes_answers_is_refused_before_it_trains(mixed, study, capsys, method):
    assert "a is raw text" in refusal(capsys, study.arguments(*mixed, f"method={method}"))
    assert not study.output_dir.exists()
    assert plan(*mixed, f"method={method}", "stream.held_out=[a,c]")
