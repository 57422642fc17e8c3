"""Whole runs with the tiny model."""

import json
import shutil
from collections import Counter

import pytest
import torch
import yaml
from helpers import LEARNS, ROOT, Study, advance_to, plan, refusal, runner_for, settings_of, write
from models import outputs_in_plain_peft, save_model

from cl_sweep.cli import main
from cl_sweep.data import demo
from cl_sweep.model.learner import Learner
from cl_sweep.model.tiny import tiny_folder
from cl_sweep.store.folder import FORMAT_VERSION


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    study = Study(tmp_path_factory.mktemp("runs"))
    methods = "method=none,baseline,fixed,gate,mix,ewc,forever,joint"
    return {run.result["method"]: run for run in study.sweep(*LEARNS, methods, "compute.reuse_first_task=false")}


def passes_by_task(run):
    return Counter(replay["task"] for replay in run.result["replays"])


def test_what_a_run_leaves(runs):
    run = runs["gate"]
    result = run.result
    assert {path.name for path in run.path.iterdir()} == {
        ".lock",
        ".result.lock",
        "adapter",
        "config.yaml",
        "predictions",
        "result.json",
        "run.log",
        "trace.jsonl",
    }
    assert run.path.name == f"demo-order1-gate-tiny-smoke-seed42-{result['hash']}"
    assert (result["format_version"], result["tasks"]) == (FORMAT_VERSION, ["animal", "place", "mood"])
    assert [[score is None for score in row] for row in result["scores"]] == [[0, 1, 1], [0, 0, 1], [0, 0, 0]]
    assert result["op"] == pytest.approx(sum(result["scores"][2]) / 3) and result["op"] > 0
    assert result["replay_passes"] == len(result["replays"]) == sum(event["event"] == "replay" for event in run.trace)
    assert result["replays"][0] == {"task": "place", "step": 4}
    assert [(step["task"], step["step"]) for step in run.steps] == [
        (t, n) for t in result["tasks"] for n in range(1, 37)
    ]
    assert {"loss", "l2", "tau", "cue_kl", "cue_perf", "alpha", "lambda_kl", "lambda_perf"} <= run.steps[-1].keys()
    assert (result["cost"]["probe"]["steps"], result["schedule"]["probe_steps"]) == (2 * 9, 2 * 8)
    assert {"code_version", "libraries", "model_revision", "data_checksums", "device", "precision"} <= result[
        "provenance"
    ].keys()
    rows = run.predictions["after-03/02-place.jsonl"]
    assert sum(row["score"] for row in rows) / 12 == pytest.approx(result["scores"][2][1])
    invalid = sum(row["output"].casefold() not in ("europe", "asia", "africa") for row in rows)
    assert result["invalid_labels"][2][1] == pytest.approx(100 * invalid / 12)
    assert yaml.safe_load((run.path / "config.yaml").read_text())["method"]["weight"] == 2


def test_replay_does_not_advance_tau(runs):
    steps = [step for step in runs["baseline"].steps if step["task"] == "mood"]
    assert steps[-1]["tau"] == pytest.approx(sum(step["l2"] for step in steps))
    assert steps[3]["day"] == pytest.approx(sum(step["l2"] for step in steps[:4]))


def test_lambda_0_gives_the_baselines_adapter_bit_for_bit(runs, study):
    for run in study.sweep(*LEARNS, "lambda=0", "cue=perf"):
        assert run.result["cost"]["probe"]["steps"] > 0
        assert run.adapter == runs["baseline"].adapter != runs["fixed"].adapter


@pytest.mark.parametrize("method", ["none", "fixed", "gate"])
def test_methods_are_identical_until_their_first_different_decision(runs, method):
    def history(run):
        return [(e["event"], e["task"], e.get("step"), e.get("loss"), e.get("l2"), e.get("losses")) for e in run.trace]

    ours, theirs = next(
        pair for pair in zip(history(runs[method]), history(runs["baseline"]), strict=False) if pair[0] != pair[1]
    )
    assert {ours[0], theirs[0]} in ({"replay", "step"}, {"replay", "score"})


def test_other_test_labels_change_neither_adapter_nor_replays(runs, study, monkeypatch):
    rows = demo._rows

    def relabelled(task, split):
        return (
            rows(task, split)
            if split == "train"
            else [demo.TextExample(row.id, row.input, ("a longer label",)) for row in rows(task, split)]
        )

    monkeypatch.setattr(demo, "_rows", relabelled)
    run = study.run(*LEARNS, "method=gate")
    assert run.result["op"] == 0
    assert (run.adapter, run.result["replays"]) == (runs["gate"].adapter, runs["gate"].result["replays"])


def test_each_task_and_its_replay_have_their_own_optimiser_and_rate(study, monkeypatch):
    calls, batches, gradient, update = [], [], Learner.gradient, Learner.update

    def spy_on_gradient(learner, batch, *rest):
        batches.append(tuple(item.id for item in batch))
        return gradient(learner, batch, *rest)

    def spy_on_update(learner, loss, direction, optimizer, lr, *rest):
        calls.append((optimizer, lr, batches[-1]))
        return update(learner, loss, direction, optimizer, lr, *rest)

    monkeypatch.setattr(Learner, "gradient", spy_on_gradient)
    monkeypatch.setattr(Learner, "update", spy_on_update)
    study.sweep(
        "method=none,baseline",
        "train.lr=0.006",
        "train.warmup_steps=2",
        "replay.lr_scale=0.5",
        "compute.reuse_first_task=false",
    )
    plain, replaying = calls[:24], calls[24:]
    optimizers = list(dict.fromkeys(optimizer for optimizer, _, _ in replaying))
    assert len(optimizers) == 5  # three tasks, two of them with a memory
    training = [call for call in replaying if call[0] in (optimizers[0], optimizers[1], optimizers[3])]
    assert [call[1:] for call in training] == [call[1:] for call in plain]
    assert [1000 * lr for _, lr, _ in plain[:8]] == pytest.approx([0, 3, 6, 5, 4, 3, 2, 1])
    assert {lr for optimizer, lr, _ in replaying if optimizer in (optimizers[2], optimizers[4])} == {0.003}


def test_default_probes_are_training_rows_that_are_kept_and_never_trained_on_again(study, monkeypatch):
    runner, trained = runner_for(study, "method=derpp", "schedule=gate", "memory.fraction=0.25"), []
    gradient = runner.learner.gradient
    monkeypatch.setattr(
        runner.learner, "gradient", lambda batch, *rest: trained.extend(batch) or gradient(batch, *rest)
    )
    for at in (1, 2):
        probes = advance_to(runner, at).stage.probes
        assert Counter(probe.task for probe in probes) == dict.fromkeys(runner.stage.earlier, 8 // at)
        assert set(probes) <= set(runner.tasks[0].train + runner.tasks[1].train)
        trained.clear()
        advance_to(runner, at, "end")
        assert trained and not {probe.prompt for probe in probes} & {example.prompt for example in trained}
    assert runner.record.examples_kept == runner.memory.capacity + 8


def test_a_memory_of_all_rows_leaves_only_replayed_probes_and_says_so(study):
    result = study.run("memory.fraction=1", "train.limit=8").result
    assert result["schedule"]["probe_steps"] and "The probes of place are replayed" in result["warnings"][0]


def test_the_performance_cue_moves_the_clock_by_default(study):
    runs = study.sweep(*LEARNS, "probe.interval=2", "method=baseline,fixed", "cue=perf", "lambda=2,4")
    assert len({repr(run.result["replays"]) for run in runs}) == 3
    assert all(run.result["schedule"]["moved_the_clock"]["perf"] for run in runs[1:])


@pytest.mark.parametrize("source", ["memory", "heldout"])
def test_probes_come_from_old_tasks_train_files(study, source):
    runner = runner_for(study, f"probe.source={source}", "data.holdout=6", "memory.fraction=0.5")
    stages = advance_to(runner, 2).stages
    probes, trained = set(stages[2].probes), {item for stage in stages for item in stage.examples}
    assert Counter(probe.id.rpartition("-")[0] for probe in probes) == {"animal-train": 4, "place-train": 4}
    assert probes <= set(stages[2].memory) if source == "memory" else not probes & trained
    assert not (stages[0].probes or stages[0].memory)


def test_the_methods_to_compare_with(runs):
    assert (runs["none"].result["replay_passes"], runs["none"].result["warnings"]) == (0, [])
    joint = runs["joint"].result
    assert (len(joint["scores"]), joint["bwt"], joint["cost"]["train"]["steps"]) == (1, None, 108)
    mix = runs["mix"].result
    assert mix["cost"]["replay"]["tokens"] > 0 and not mix["warnings"]
    assert mix["cost"]["train"]["tokens"] == runs["none"].result["cost"]["train"]["tokens"]
    assert runs["forever"].result["replays"][-1] == {"task": "mood", "step": 36}
    # The penalty is zero where a task starts, so the two part only after a step that moved.
    ewc, none = ([step["loss"] for step in runs[name].steps] for name in ("ewc", "none"))
    assert ewc[:38] == none[:38] and ewc[38] > none[38]
    assert len({run.adapter for run in runs.values()}) == len(runs)


def test_a_closing_replay_is_one_more_pass_a_task(study):
    plain, closing = (study.run("method=baseline", f"replay.closing={flag}") for flag in ("false", "true"))
    assert closing.result["replays"][: passes_by_task(plain)["place"] + 1][-1] == {"task": "place", "step": 8}
    assert passes_by_task(closing)["place"] == passes_by_task(plain)["place"] + 1


def test_each_control_spends_its_references_passes_at_other_steps_a_closing_one_included(study):
    runs = study.sweep("method=uniform,random,steps,end", "method.match=gate", "replay.closing=true", "train.epochs=3")
    [gate] = [run for run in runs if run.result["method"] == "gate"]
    assert len({json.dumps(run.result["replays"]) for run in runs}) == len(runs) == 5
    for run in runs:
        assert passes_by_task(run) == passes_by_task(gate)
        assert run.result["cost"]["replay"]["tokens"] == gate.result["cost"]["replay"]["tokens"]


def test_ends_scores_only_what_op_and_bwt_need(runs, study):
    ends, full = study.run(*LEARNS, "method=gate", "eval.matrix=ends").result, runs["gate"].result
    assert sum(score is not None for row in ends["scores"] for score in row) == 5
    assert (ends["op"], ends["bwt"]) == (full["op"], full["bwt"])


def test_a_reused_first_task_gives_the_same_runs(runs, study):
    shared = study.sweep(*LEARNS, "method=none,gate,forever")
    for run in shared:
        assert run.essence() == runs[run.result["method"]].essence()
        assert run.result["provenance"]["first_task_reused"] == (run.result["method"] != "none")


def test_a_reused_first_task_calibrates_a_streams_clock(study):
    study.run("method=none")
    reused = study.run("method=gate", "clock.scope=stream")
    alone = study.run("method=gate", "clock.scope=stream", "study=alone")
    assert reused.result["provenance"]["first_task_reused"] and not alone.result["provenance"]["first_task_reused"]
    assert reused.essence() == alone.essence()


def test_a_first_task_is_not_reused_where_it_could_differ():
    changes = ["seed=42", "seed=1", "train.lr=1e-3", "eval.limit=2", "compute.threads=2", "order=2", "data.holdout=990"]
    assert len({plan(change)[0].first_task_stem for change in changes}) == len(changes)
    assert plan("method=none")[0].first_task_stem == plan()[0].first_task_stem


def test_a_first_task_is_not_reused_on_another_processor(study, monkeypatch):
    study.run("method=none", "compute.device=cpu")
    another = {**torch.cpu.get_capabilities(), "cpu_name": "Another"}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: another)
    provenance = study.run("method=baseline", "compute.device=cpu").result["provenance"]
    assert provenance["device"].startswith("CPU (Another, ") and not provenance["first_task_reused"]


def test_the_saved_adapter_loaded_by_plain_peft_gives_the_recorded_predictions(runs):
    rows = runs["gate"].predictions["after-03/03-mood.jsonl"]
    assert outputs_in_plain_peft(runs["gate"].path / "adapter", "mood", rows) == [row["output"] for row in rows]
    assert any(row["score"] for row in rows)


@pytest.mark.parametrize("path", ["auto", "plain"])
def test_decoding_is_greedy_whatever_the_generation_config_says(study, tmp_path, path):
    model = shutil.copytree(tiny_folder(settings_of().data.cache), tmp_path / "model")
    asks = {
        "do_sample": True,
        "temperature": 5.0,
        "repetition_penalty": 9.0,
        "no_repeat_ngram_size": 1,
        "min_new_tokens": 5,
    }
    write(model / "generation_config.json", json.dumps(asks))
    sampling = study.run(f"model.path={model}", f"compute.path={path}", "method=none", "study=sampling")
    assert sampling.predictions == study.run("method=none").predictions


def test_other_models_take_the_plain_path_and_say_so(study, tmp_path, capsys):
    result = study.run(f"model.path={save_model('gpt2', tmp_path / 'model')}", "method=gate").result
    assert "this is gpt2" in capsys.readouterr().out
    assert (result["provenance"]["path"], result["replay_passes"] > 0) == ("plain", True)
    assert result["provenance"]["lora_targets"] == ["c_attn"]


def test_damaged_weights_are_named(study, tmp_path, capsys):
    model = save_model("llama", tmp_path / "model")
    write(model / "model.safetensors", (model / "model.safetensors").read_bytes()[:5000])
    assert f"Cannot load {model}" in refusal(capsys, study.arguments(f"model.path={model}"))


def test_finished_runs_are_skipped_even_if_their_folder_is_renamed(study, capsys):
    run = study.run("method=none")
    run.path.rename(run.path.with_name(f"mine-{run.result['hash']}"))
    assert [new.result["method"] for new in study.sweep("method=none,baseline")] == ["baseline"]
    assert "Skipping 1 run: 1 finished" in capsys.readouterr().out


def test_a_loss_that_is_not_finite_fails_the_run_and_no_other(study, capsys):
    assert study.main("-m", "train.lr=1e37,1e-3") == 1
    output = capsys.readouterr()
    assert "not finite in step" in output.err and "2 runs: 1 finished, 1 failed" in output.out
    assert len(study.finished()) == 1


def test_a_run_that_never_replayed_says_so(study, capsys):
    warnings = study.run("method=baseline", "clock.calibration_steps=99").result["warnings"]
    assert len(warnings) == 3 and "never did" in warnings[-1]
    assert "Warning: method=baseline should replay, but never did" in capsys.readouterr().out


def test_progress_is_plain_lines_in_a_log(study, capsys):
    run = study.run()
    output = capsys.readouterr().out
    for words in (
        "task 2/3 place, step 8/8, loss ",
        " left\n",
        "replay after step 2",
        "after   animal  place  mood",
        "moved the clock",
    ):
        assert words in output and words in (run.path / "run.log").read_text()
    assert not {"\r", "\x1b"} & set(output) and "hours" not in output


@pytest.mark.parametrize("warmup", [2, None])
def test_forever_starts_a_new_optimiser_and_schedule_after_each_pass(study, warmup):
    restart = f"method.restart_warmup={warmup or 'null'}"
    runner = advance_to(runner_for(study, "method=forever", "method.days=[1]", "train.lr=0.008", restart), 1)
    rates = []
    while runner.cursor.step < 8:
        is_training = runner.cursor.phase == "train"
        runner.advance()
        rates += [1000 * runner.model.call.lr] * is_training
    assert runner.record.replays == [{"task": "place", "step": 2}]
    assert rates == pytest.approx(
        [0, 8, 0, 4, 8, 6, 4, 2] if warmup else [0, *(8 * left / 7 for left in range(7, 0, -1))]
    )
    assert runner.optimizers["train"].state_dict()["state"][0]["step"] == (6 if warmup else 8)


def test_the_documented_plugins_run_and_reach_the_tables(study, tmp_path, capsys):
    plugin = shutil.copytree(ROOT / "docs" / "examples" / "plugin", tmp_path / "plugin")
    runs = study.sweep("--config-dir", plugin, "schedule=fixed,falling", "cue=loss")
    assert [run.result["replay_passes"] > 0 for run in runs] == [True, True]
    assert main(["tables", str(study.output_dir)]) == 0
    assert {"Loss λ=2", "When the loss falls"} <= {
        line[8:].split("  ")[0] for line in capsys.readouterr().out.splitlines()
    }

    write(plugin / "my_parts.py", (plugin / "my_parts.py").read_text() + "EDITED = True\n")
    assert len(study.sweep("--config-dir", plugin, "schedule=falling")) == 1


@pytest.mark.parametrize("stream", ["long_seq", "superni"])
def test_the_long_streams_run_and_replay(real_data, study, stream):
    brief = ("eval.matrix=ends", "eval.max_new_tokens=4", "eval.limit=2", "train.limit=6", "train.batch_size=2")
    run = study.run(f"stream={stream}", "order=2", "method=gate", "train.epochs=1", *brief)
    assert set(passes_by_task(run)) == set(run.result["tasks"][1:])
