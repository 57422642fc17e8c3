"""What any method can be given, what it leaves, and how the tables show what it used."""

import shutil
from collections import Counter
from dataclasses import replace

import pandas as pd
import pytest
import torch
from helpers import LEARNS, ROOT, Study, advance_to, example, hash_of, options_in, plan, refusal, runner_for, stage
from interruptions import run_in_pieces
from models import answer_tokens, demo_prompts, outputs_in_plain_peft
from safetensors.torch import load

import cl_sweep
from cl_sweep.cli import main
from cl_sweep.methods.interface.memory import Memory

METHODS = "none,mix,ewc,derpp,inclora,per_task,moelora,sapt,magmax,sure,tasl,joint"
SHORT = (*LEARNS, "train.epochs=1", "eval.limit=4", "eval.matrix=ends")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    study = Study(tmp_path_factory.mktemp("comparing"))
    study.sweep(*SHORT, f"method={METHODS}", "method.decay=0.5")
    return study


def run_of(study, method):
    [run] = [run for run in study.finished() if run.result["method"] == method]
    return run


# One for each way in which the evaluated weights can differ from the trained ones.
@pytest.mark.parametrize("method", ["none", "inclora", "per_task", "moelora", "sapt", "magmax", "sure", "tasl"])
def test_a_saved_adapter_gives_the_recorded_predictions(made, method):
    run = run_of(made, method)
    for name in ("01-animal", "03-mood"):
        rows, task = run.predictions[f"after-03/{name}.jsonl"], name[3:]
        recorded = [row["output"] for row in rows]
        model = cl_sweep.load_model(run.path, task=task, device="cpu")
        assert model.generate(demo_prompts(task, rows), answer_tokens(task)) == recorded
        folder = run.path / "adapter" / (name if method == "per_task" else "")
        if method in ("moelora", "sapt"):
            assert [path.name for path in folder.iterdir()] == ["routed.safetensors"]  # which PEFT cannot mistake
        else:
            assert outputs_in_plain_peft(folder, task, rows) == recorded


def test_load_model_says_what_is_wrong(made, tmp_path):
    shutil.copytree(run_of(made, "none").path, tmp_path / "public", ignore=shutil.ignore_patterns("adapter", "*.yaml"))
    for folder, task, words in [
        (run_of(made, "per_task").path, None, "Choose one with task="),
        (run_of(made, "none").path, "animals", "no task 'animals'"),
        (tmp_path, None, "not the folder of a finished run"),
        (tmp_path / "public", None, "exported run has no adapter"),
    ]:
        with pytest.raises(cl_sweep.UserError, match=words):
            cl_sweep.load_model(folder, task)


def test_the_tables_show_what_makes_a_comparison_unequal(made, tmp_path, capsys):
    assert main(["tables", str(made.output_dir), "--out", str(tmp_path)]) == 0
    rows = pd.read_csv(tmp_path / "resources.csv").set_index("method")
    weights = 2 * 8 * ((64 + 64) + (64 + 32) + (128 + 64))  # layers, rank, and q, v and down
    assert rows.loc["No replay", ["examples_kept", "bytes_kept", "trainable_weights", "extra_tokens"]].tolist() == [
        0,
        0,
        weights,
        0,
    ]
    assert rows["trainable_weights"]["MoELoRA"] == weights + 2 * 4 * (64 + 64 + 128)
    assert rows["bytes_kept"][["IncLoRA", "EWC", "Per-task LoRA"]].tolist() == [4 * weights * n for n in (2, 2, 3)]
    assert rows["examples_kept"][["Mixed replay", "DER++", "SuRe", "EWC", "Joint training"]].tolist() == [
        10,
        10,
        10,
        0,
        96,
    ]
    assert 4 * 50 * 10 < rows["bytes_kept"]["Mixed replay"] < 4 * 80 * 10
    assert 10 * 5 * 64 * 4 < rows["bytes_kept"]["DER++"] < 10 * 5 * 257 * 4  # hidden states, and not logits
    tokens = run_of(made, "derpp").tokens
    assert rows["extra_tokens"]["DER++"] == tokens["replay"] + tokens["method"]
    assert list(rows.index[rows["told_the_task"] > 0]) == ["Per-task LoRA"]
    assert capsys.readouterr().out.count("Per-task LoRA‡") == 1


def test_experiment_baselines_has_every_method_and_the_published_rows_have_their_labels():
    runs = plan("experiment=baselines", "order=1")
    methods, schedules = options_in("method"), options_in("schedule")
    assert {run.settings.method.name for run in runs} >= methods - schedules
    published = pd.read_csv(ROOT / "cl_sweep" / "report" / "published.csv").query("source == 'arXiv 2601.03938'")
    assert len(published) == 14 * 3
    assert set(published["method"]) - {run.label for run in runs} == {
        "VBM",
        "Fixed interval",
        "MIGU listed as using a memory",
    }


def test_the_reservoir_rule_holds_each_example_equally_often_whatever_its_task():
    held = Counter()
    for seed in range(600):
        tasks = [
            replace(stage(seed=seed, name=name), examples=[example(name=item) for item in name], earlier=("",) * at)
            for at, name in enumerate(["abcdef", "gh", "unused"])
        ]
        memory = Memory(0.5, tasks, "reservoir")
        for task in tasks[:2]:
            memory.apply_rule(None, task)
        held.update(item.id for item in memory)
    assert [held[name] / 600 for name in "abcdefgh"] == pytest.approx([4 / 8] * 8, abs=0.07)


def test_the_highest_loss_rule_keeps_each_tasks_hardest_examples(study):
    runner = advance_to(runner_for(study, "method=mix", "memory.rule=highest_loss", "memory.fraction=0.25"), 0, "score")
    examples = runner.stage.examples
    assert runner.memory == [examples[row] for row in runner.learner.losses(examples).topk(4).indices]
    assert runner.costs["method"].tokens == sum(item.length for item in examples)


@pytest.mark.parametrize("method", ["gate", "derpp", "sure", "ssr", "sapt"])
def test_a_rule_takes_the_place_of_any_methods_own(study, method):
    runner = advance_to(
        runner_for(study, f"method={method}", "memory.rule=reservoir", "memory.fraction=0.25"), 2, "end"
    )
    assert len(runner.memory) == 8 and set(runner.memory) <= {*runner.stages[0].examples, *runner.stages[1].examples}
    assert plan(f"method={method}", "memory.rule=reservoir")[0].label.endswith(
        "(reservoir memory)" if method == "gate" else "memory in place of its own)"
    )
    assert runner.record.examples_kept == (16 if method == "gate" else 8)  # with its probes


def test_an_option_that_changes_nothing_makes_no_new_run():
    assert hash_of("method=mix", "memory.rule=balanced", "ema.decay=0") == hash_of("method=mix")
    assert hash_of("method=olora", "memory.rule=reservoir") == hash_of("method=olora")
    assert hash_of("method=derpp", "memory.rule=balanced") != hash_of("method=derpp")


def test_a_moving_average_follows_every_step_and_pass_and_is_what_is_evaluated(study):
    runner = advance_to(runner_for(study, "method=baseline", "ema.decay=0.9"), 0)
    expected = runner.model.weights.detach().clone()
    while (runner.cursor.stage, runner.cursor.phase) != (1, "score"):
        is_step = runner.cursor.phase in ("train", "replay")
        runner.advance()
        if is_step:
            expected = expected.lerp(runner.model.weights.detach(), 0.1)
    assert runner.record.replays
    torch.testing.assert_close(runner.weights_to_evaluate()[0], expected)


@pytest.mark.parametrize("method", ["tasl", "inclora"])
def test_an_average_that_forgets_at_once_is_the_method_itself(study, method):
    averaged, plain = (load(study.run(f"method={method}", f"ema.decay={decay}").adapter) for decay in (1e-9, 0))
    torch.testing.assert_close(averaged, plain)


def test_a_frozen_pair_is_still_evaluated_as_its_average(study):
    runner = advance_to(runner_for(study, "method=inclora", "ema.decay=0.9"), 0, "score")
    first = runner.model.layers(runner.weights_to_evaluate()[0])[0]
    _, frozen_a, frozen_b, *_ = advance_to(runner, 1, "score").weights_to_evaluate()
    assert frozen_a.equal(first.A) and frozen_b.equal(first.B) and not frozen_b.equal(runner.model.layers()[0].frozen_B)


def test_a_moving_average_leaves_training_alone_shares_no_first_task_and_resumes(study, monkeypatch):
    arguments = ("method=olora", "ema.decay=0.9", "memory.rule=reservoir")
    averaged, plain = study.run(*arguments, "study=whole"), study.run(arguments[0], arguments[2])
    assert averaged.losses == plain.losses and averaged.adapter != plain.adapter
    assert "EMA 0.9)" in averaged.result["label"]
    assert run_in_pieces(study, monkeypatch, arguments, 5).essence() == averaged.essence()


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("method=sure ema.decay=0.9", "ema.decay cannot apply"),
        ("ema.decay=1", "ema.decay=1 is not valid"),
        ("memory.rule=fifo", "'reservoir'"),
        ("method=lwf method.strength=2", "share from 0 to 1"),
        ("method=ssr method.budget=3", "raise memory.fraction"),
        ("method=migu method.strength=2", "less than or equal to 1"),
    ],
)
def test_bad_options_are_refused(study, capsys, argument, words):
    assert words in refusal(capsys, study.arguments(*argument.split()))


def test_a_method_with_a_gate_for_each_task_counts_one_as_trainable(study):
    runs = study.sweep("method=inflora,gainlora", "train.limit=4", "train.epochs=1", "eval.limit=1")
    counts = {run.result["method"]: run.result["resources"]["trainable_weights"] for run in runs}
    assert counts["gainlora"] - counts["inflora"] == 64 * 100 + 100 * 64 + 64


def test_the_snapshot_of_a_cue_counts_among_what_is_kept(study):
    runner = advance_to(runner_for(study, "method=fixed", "train.epochs=1"), 1)
    assert runner.record.bytes_kept > sum(features.nbytes for features in runner.prober.snapshot) > 0


def test_ewc_holds_each_old_task_by_the_length_of_the_present_one(study):
    runner = advance_to(runner_for(study, "method=ewc", "method.samples=2", "stream.epochs={place:1,mood:4}"), 2)
    assert runner.stage.steps == 4 * runner.stages[1].steps
    reach = runner.stage.train.lr * runner.stage.steps
    assert runner.method.parabola["fisher"].sum().item() == pytest.approx(2 * 300 / reach**2, rel=1e-4)
