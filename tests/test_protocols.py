"""TRACE, O-LoRA's recipe, and the settings that make a score comparable with another paper's."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import hash_of, plan, runner_for, settings_of, stage, train_settings, write
from torch.utils.data import DistributedSampler

from cl_sweep.data.encoding import Encoder
from cl_sweep.data.streams import Sources
from cl_sweep.methods.olora import OLora
from cl_sweep.model.layer import Layer
from cl_sweep.model.loading import load_tokenizer
from cl_sweep.model.tiny import tiny_folder
from cl_sweep.report.logged_runs import LOGGED

SEVEN = ("stream=trace", "stream.held_out=[MeetingBank]")


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(tiny_folder(settings_of().data.cache))


def load(*overrides):
    settings = settings_of(*overrides)
    return {task.name: task for task in Sources().load(settings, Sources().checksums(settings))}


def texts(tokenizer, task, limit=10**6):
    """The prompt and the answer of each evaluated row, as the model reads them."""
    rows = Encoder(tokenizer, limit, 8, None).encode_task(task).scored
    return [
        [tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in (row.prompt, row.answer[:-1])]
        for row in rows
    ]


def test_trace_has_its_rows_and_metrics(real_data):
    tasks = load(*SEVEN, "recipe=trace")
    assert {name: (task.metric, len(task.train), len(task.scored)) for name, task in tasks.items()} == {
        "C-STANCE": ("identical", 500, 100),
        "FOMC": ("identical", 500, 100),
        "Py150": ("edit_similarity", 500, 100),
        "ScienceQA": ("choice", 500, 100),
        "NumGLUE-cm": ("identical", 500, 81),
        "NumGLUE-ds": ("identical", 500, 100),
        "20Minuten": ("sari", 500, 100),
        "MeetingBank": ("rouge_l_trace", 0, 100),
    }
    assert [tasks[name].scored_in_train for name in ("NumGLUE-ds", "Py150", "FOMC")] == [6, 5, 1]
    pinned = Sources().checksums(settings_of("stream=trace"))["MeetingBank"]["train"]
    assert pinned == "b68e10da75948963d8c4a415026ba461f8383722"


def test_traces_prompts_are_upstreams_and_keep_their_end(real_data, tokenizer):
    settings = settings_of(*SEVEN)
    for name, task in load(*SEVEN).items():
        rows = json.loads((settings.data.cache / "data" / Sources().checksums(settings)[name]["dev"]).read_bytes())
        upstream = {(row["prompt"], row["answer"].strip()) for row in rows}
        whole = texts(tokenizer, task)
        assert set(map(tuple, whole)) <= upstream
        encoded = Encoder(tokenizer, 30, 8, None).encode_task(task).scored
        for item, (prompt, _) in zip(encoded, whole, strict=True):
            assert item.source == prompt  # what SARI compares with
            assert list(item.prompt[item.shared :]) == tokenizer(prompt).input_ids[-30:]
            assert tokenizer.decode(item.prompt[: item.shared]).rstrip("\n") == task.instruction


@pytest.mark.parametrize(("order", "epochs"), [(1, [5, 3, 7, 5, 3, 5, 5, 7]), (2, [5, 5, 3, 7, 5, 5, 7, 3])])
def test_traces_epochs_follow_their_tasks_unless_epochs_are_typed(order, epochs):
    for typed, expected in (
        ((), epochs),
        (("train.epochs=1",), [1] * 8),
        (("train.epochs=2", "replay.epochs=1"), [2] * 8),
    ):
        settings = settings_of("stream=trace", f"order={order}", *typed)
        assert [settings.train_for(task).epochs for task in settings.tasks] == expected


def test_epochs_by_task_set_the_steps_also_in_joint_training(study):
    steps = [stage.steps for stage in runner_for(study, "stream.epochs={place:4}", "method=none").stages]
    assert steps == [8, 16, 8]
    assert runner_for(study, "stream.epochs={place:4}", "method=joint").stage.steps == sum(steps)
    assert hash_of("stream.epochs={place:2}") == hash_of() != hash_of("stream.epochs={place:4}")


def test_a_constant_learning_rate_keeps_its_warm_up():
    train = train_settings(lr=1.0, warmup_steps=2, lr_schedule="constant")
    assert [train.lr_at(step, 5) for step in range(1, 6)] == [0, 0.5, 1, 1, 1]


@pytest.mark.parametrize(("warmup", "rates"), [(0, [1, 0, 1, 1, 1, 1]), (4, [1, 0, 0.5, 0.79248, 1, 1])])
def test_deepspeeds_learning_rates(warmup, rates):
    train = train_settings(lr=1.0, warmup_steps=warmup, lr_schedule="deepspeed")
    assert [train.lr_at(step, 6) for step in range(1, 7)] == pytest.approx(rates, abs=1e-5)


def test_o_loras_penalty_falls_as_in_its_authors_log_only_at_their_learning_rates():
    """It needs no data. Its scale depends on how far the first task moved A, so only its course is compared."""
    with_penalty, without = (np.array(LOGGED["methods"][name]["losses"][1]) for name in ("olora", "inclora"))
    theirs, misses, olora = with_penalty - without, {}, OLora()
    olora.task = SimpleNamespace(index=1)
    for schedule in ("deepspeed", "constant"):
        train, penalties = replace(settings_of("recipe=olora").train, lr_schedule=schedule), []
        old, new = torch.empty(2, 8, 8, 1024).uniform_(-1 / 32, 1 / 32, generator=torch.Generator().manual_seed(0))
        optimizer = torch.optim.AdamW(new := [a.clone().requires_grad_() for a in new], weight_decay=0)
        layers = [Layer("q", a, None, frozen, None) for a, frozen in zip(new, old, strict=True)]
        model = SimpleNamespace(layers=layers.copy)
        for step in range(1, 71):
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] = train.lr_at(step, 79)
            (penalty := olora.penalty(model, replaying=False)).backward()
            optimizer.step()
            penalties.append(penalty.item())
        ours = np.reshape(penalties, (7, 10)).mean(1)
        misses[schedule] = np.abs(ours / ours[0] / (theirs / theirs[0]) - 1).max()
    assert misses["deepspeed"] < 0.08 < 0.15 < misses["constant"], misses
    assert settings_of("recipe=olora").train.lr_schedule == "deepspeed"


def test_o_loras_prompts(real_data, tokenizer):
    tasks = load(
        "stream=long_seq",
        "recipe=olora",
        "data.cut=right",
        "eval.split=dev",
        "eval.limit=1",
        "stream.orders=[[sst-2,copa]]",
    )
    sst, copa = tasks.values()
    question = "What is the sentiment of the following paragraph? Choose one from the option."
    head = f"Task:SC\nDataset:SST-2\n{question}\nOption: Good, Bad \n"
    assert texts(tokenizer, sst, 9)[0][0] == f"{head}{sst.scored[0].input[:9]}\nAnswer:"
    assert texts(tokenizer, copa)[0][0] == f"Task:COPA\nDataset:COPA\n{copa.scored[0].input}\nAnswer:"
    assert sst.metric == "exact_match_no_punctuation"


@pytest.mark.parametrize(
    ("template", "end", "answer"),
    [
        ("plain", "Do {task}.\nQ\nAnswer:", " one"),
        ("bare", "Do {task}.\nQ", "one"),
        ("alpaca", "the request.\n\n### Instruction:\nDo {task}.\n\n### Input:\nQ\n\n### Response:\n", "one"),
        (r"'[{task}] {instruction}\n<{input}> = '", "[t] Do {task}.\n<Q> =", " one"),
    ],
)
def test_templates_references_and_normalisation(tmp_path, tokenizer, template, end, answer):
    for split in ("train", "dev"):
        write(tmp_path / "t" / f"{split}.jsonl", json.dumps({"input": "Q", "output": ["one", "1."]}))
    stream = ("stream=files", f"stream.path={tmp_path}", "stream.instruction=Do {task}.", "stream.metric=exact_match")
    [[prompt, found]] = texts(tokenizer, load(*stream, f"data.template={template}")["t"])
    assert prompt.endswith(end) and found == answer

    def scores(*settings):
        [item] = Encoder(tokenizer, 99, 8, None).encode_task(load(*stream, *settings)["t"]).scored
        return [item.score(output) for output in ("One", "1.", "1")]

    if template == "plain":
        assert scores() == [100, 100, 0]
        assert scores("eval.references=first") == [100, 0, 0]
        assert scores("eval.normalize=punctuation") == [100, 100, 100]
        assert scores("eval.normalize=none") == [0, 100, 0]


def test_each_of_these_settings_makes_another_run():
    settings = "data.template=alpaca data.cut=left eval.references=first eval.normalize=none train.beta2=0.9"
    settings += " train.lr_schedule=constant lora.layers=1 eval.matrix=all seed=42"
    assert len({hash_of(setting) for setting in settings.split()}) == 9
    assert hash_of("checkpoint.keep_adapters=true", "compute.gradient_checkpointing=true") == hash_of()


def test_oloras_own_runs_have_its_rows_batches_and_prompts(real_data, tokenizer):
    runs = plan("experiment=reproduce_olora", "stream=olora", "recipe=olora", "eval.split=dev", "eval.limit=2")
    assert [run.settings.train_for("mnli").epochs for run in runs] == [2, 1, 1]
    assert len({run.first_task_stem for run in runs}) == 1
    settings = runs[0].settings
    yelp, amazon, mnli = Sources().load(settings, runs[0].checksums)
    assert [len(task.train) for task in (yelp, amazon, mnli)] == [5000, 5000, 3000]

    rows = json.loads((settings.data.cache / "data" / runs[0].checksums["yelp"]["train"]).read_bytes())
    task = replace(stage(seed=42), examples=yelp.train, train=settings.train)
    for device in (0, 7):
        order = list(DistributedSampler(rows, num_replicas=8, rank=device, seed=42))
        ours = [row.input for step in range(1, task.steps + 1) for row in task.batch(step)[device::8]]
        assert task.steps == 79 and ours == [rows[at]["sentence"] for at in order]

    whole = (
        "Task:SC\nDataset:yelp\nWhat is the sentiment of the following paragraph? Choose one from the option.\n"
        "Option: very negative, negative, neutral, positive, very positive \n{}\nAnswer:"
    )
    some = Encoder(tokenizer, 512, 8, None).encode_task(replace(yelp, train=yelp.train[:40])).train
    assert [list(item.prompt) for item in some] == [
        tokenizer(whole.format(row["sentence"])).input_ids[:512] for row in rows[:40]
    ]
    assert {item.tokens_cut > 0 for item in some} == {False, True}


def test_oloras_unlabelled_test_rows_stay(real_data):
    mnli = load("stream=olora", "recipe=olora", "stream.orders=[[mnli]]")["mnli"]
    assert (len(mnli.scored), sum(row.references == ("-",) for row in mnli.scored), len(mnli.labels)) == (7600, 131, 3)


def test_torchs_order_lets_a_first_task_be_shared(study):
    none, inclora = study.sweep("method=none,inclora", "train.shuffle=torch", "train.loss_shards=2")[::-1]
    assert inclora.reused and inclora.losses[:8] == none.losses[:8] != study.run("method=none").losses[:8]
