"""`tune` on this machine. test_slurm.py has it on a cluster."""

import json
import math
import re

import pytest
from helpers import QUICK, options_in, plan, refusal, write, write_plugin
from interruptions import stop_after

from cl_sweep.cli import main
from cl_sweep.compose.composer import Composer
from cl_sweep.compose.grid import expand
from cl_sweep.errors import UserError
from cl_sweep.files import write_json
from cl_sweep.store.folder import FORMAT_VERSION
from cl_sweep.sweep.tuning.axes import learning_rates, step_beyond
from cl_sweep.sweep.tuning.contests import TuneOptions, _candidates, plan_contests
from cl_sweep.sweep.tuning.launch import _extend
from cl_sweep.sweep.tuning.ranking import Ranking
from cl_sweep.train.execute import Outcome


def contests_of(*settings, config_dirs=(), **options):
    composer = Composer(config_dirs)
    return plan_contests(composer, expand(composer, [*QUICK, *settings], multirun=True).points, TuneOptions(**options))


def finish(run, op):
    write_json(run.folder.result_path, {"format_version": FORMAT_VERSION, "op": op, "bwt": 0.0})


@pytest.fixture
def scripted(monkeypatch):
    """In place of training: a run's OP is looked up by its split and learning rate, and no entry is a failure."""
    scores, started = {}, []

    def execute(run, *_):
        started.append(run)
        op = scores.get((run.settings.eval.split, run.settings.train.lr))
        if op is None:
            run.folder.write_state("failed", "Out of memory.")
            return Outcome("failed")
        finish(run, op)
        names = {
            "method": run.settings.method.name,
            "stream": run.settings.stream.name,
            "model": "tiny",
            "recipe": "smoke",
        }
        write_json(run.folder.result_path, run.folder.read_result() | names | {"identity": run.identity})
        return Outcome("finished")

    monkeypatch.setattr("cl_sweep.sweep.workers.execute", execute)
    return scores, started


def test_from_a_grid_to_a_table(study, capsys):
    grid = ("method=ewc", "method.strength=10", "train.lr=1e-6,2e-2,1e37", "train.limit=48", "eval.limit=12")
    arguments = ["tune", "-m", *study.arguments(*grid, "seed=1,2")]
    assert main(arguments) == 0
    output = capsys.readouterr().out
    trials = [run.result for run in study.finished() if run.path.parent.name == "tuned-holdout"]
    finals = [run.result for run in study.finished() if run.path.parent.name == "tuned"]
    assert {(run["identity"]["eval"]["split"], run["seed"]) for run in trials} == {("holdout", 1)}
    worse, best = sorted(trials, key=lambda run: run["op"])
    assert best["op"] > worse["op"] and best["identity"]["train"]["lr"] == 0.02
    # The very runs that a plain sweep of the winners would make.
    plain = plan(*grid, "train.lr=2e-2", "seed=1,2")
    assert sorted(run["hash"] for run in finals) == sorted(run.hash for run in plain)
    assert output.count("diverged") == 1 and "edge" not in output
    heading, ranking = (study.output_dir / "tuned" / "tuning" / "ewc.txt").read_text().split("\n", 1)
    assert heading == "== demo, tiny, smoke ==" and ranking in output

    assert main(arguments) == 0
    assert " on CPU" not in (output := capsys.readouterr().out) and output.count("winner\n") == 1
    assert main(["tables", str(study.output_dir / "tuned")]) == 0
    assert "holdout" not in capsys.readouterr().out


def test_the_holdout_alone_chooses_and_a_failure_holds_the_choice_back(study, scripted, capsys):
    scores, started = scripted
    scores.update({("holdout", 1): 40, ("holdout", 2): 50, ("test", 1): 99, ("test", 2): 1, ("test", 3): 2})

    def tune(rates):
        started.clear()
        grid = ("method=none", f"train.lr={rates}", "eval.split=test", "order=all")
        code = main(["tune", "--extend=0", *study.arguments(*grid)])
        return code, [(run.settings.eval.split, run.settings.train.lr) for run in started], capsys.readouterr()

    code, runs, output = tune("1,2")
    assert (code, runs) == (0, [("holdout", 1), ("holdout", 2), *[("test", 2)] * 3])
    assert "train.lr=2 lies at the edge of the grid, so 4 may be better" in output.out
    code, runs, output = tune("1,2,3")
    assert (code, runs) == (1, [("holdout", 3)]) and "no winner yet" in output.err and "Out of memory" in output.out
    scores["holdout", 3] = 60
    code, runs, output = tune("1,2,3")
    assert (code, runs) == (0, [("holdout", 3), *[("test", 3)] * 3])
    assert "also holds 3 runs of these methods with other settings" in output.out


@pytest.mark.parametrize(
    ("own", "expected"),
    [(3e-4, [1e-4, 3e-4, 1e-3, 3e-3]), (1e-4, [3e-5, 1e-4, 3e-4, 1e-3]), (2e-3, [3e-4, 1e-3, 3e-3, 1e-2])],
)
def test_the_learning_rates_follow_the_runs_own(own, expected):
    assert learning_rates(own) == expected


@pytest.mark.parametrize(
    ("axis", "below", "above"),
    [
        ([1e-4, 3e-4, 1e-3, 3e-3], 3e-5, 1e-2),
        ([3e-5, 1e-4, 3e-4, 1e-3], 1e-5, 3e-3),
        ([0.05, 0.5, 5], 0.005, 50),
        ([8, 16], 4, 32),
        ([0.5, 0.6, 0.7], 0.4, 0.8),
        ([1e-3, 2e-3, 3e-3], 5e-4, 4e-3),
        ([0, 1], None, 2),
        ([-4, -2], -8, -1),
        ([3], None, None),
    ],
)
def test_the_step_beyond_an_axis(axis, below, above):
    found = [step_beyond(value, axis) for value in axis]
    assert (found[0], found[-1]) == (below, above) and not any(found[1:-1])


@pytest.mark.parametrize(
    ("grid", "winner", "expected"),
    [
        ("method=moelora method.experts=1,2,4", 0, {}),
        ("method=moelora method.experts=3,4", 1, {"method.experts": 5}),
        ("method=gate lambda=1,2,4", 0, {"lambda": 0.5}),
        ("method=lwf method.strength=0.2,0.5,0.8", 2, {"method.strength": 0.92}),
        ("method=migu method.strength=0.4,0.7,1", 2, {}),
        ("method=sdft method.decay=0.9,0.99", 1, {"method.decay": 0.999}),
        ("method=osft method.frozen=0.25,0.5", 0, {"method.frozen": 0.12}),
        ("method=ewc method.strength=null,1e3,1e5", 0, {}),
        ("method=ewc method.strength=null,1e3,1e5", 1, {"method.strength": 10}),
    ],
)
def test_a_value_that_the_key_refuses_is_a_real_edge(grid, winner, expected):
    [contest] = contests_of(*grid.split(), "train.lr=1")
    assert contest.beyond(contest.candidates[winner]) == expected


@pytest.mark.parametrize(
    ("scores", "flags", "tried", "winner"),
    [
        ({1: 10, 2: 20, 4: 30, 8: 25}, [], [1, 2, 4, 8], 4),
        ({1: 10, 2: 20, 4: 20}, [], [1, 2, 4], 2),
        ({0.5: 10, 1: 10, 2: 10}, [], [1, 2, 0.5], 1),
        ({1: 10, 2: 20, 4: 30, 8: 40, 16: 50}, [], [1, 2, 4, 8, 16], 16),
        ({1: 10, 2: 20, 4: 30}, ["--extend=1"], [1, 2, 4], 4),
    ],
)
def test_a_grid_grows_until_its_winner_is_inside(study, scripted, capsys, scores, flags, tried, winner):
    scripted[0].update({(split, rate): op for rate, op in scores.items() for split in ("holdout", "dev")})
    arguments = ["tune", *flags, *study.arguments("method=none,inclora", "train.lr=1,2")]
    assert main(arguments) == 0
    rounds = [*tried[:2] * 2, *(rate for rate in tried[2:] for _ in range(2))]  # both methods' together
    expected = [*(("holdout", rate) for rate in rounds), *[("dev", winner)] * 2]
    assert [(run.settings.eval.split, run.settings.train.lr) for run in scripted[1]] == expected
    kept = (study.output_dir / "tuned" / "tuning" / "none.txt").read_text()
    assert f"{len(tried)} settings on" in kept and ("at the edge" in kept) == (winner == tried[-1])


def test_an_extension_resumes_and_shows_in_a_dry_run(study, scripted, capsys):
    scores, started = scripted
    scores |= {("holdout", 1): 10, ("holdout", 2): 20, ("dev", 2): 5}
    arguments = ["tune", *study.arguments("method=none", "train.lr=1,2")]
    assert main(arguments) == 1 and "no winner yet" in capsys.readouterr().err
    assert main([*arguments, "dry_run=true", "launcher.estimate=false"]) == 0
    assert "4 runs: 2 finished, 1 not started, 1 failed" in capsys.readouterr().out
    scores["holdout", 4] = 15
    assert main(arguments) == main(arguments) == 0 and [run.settings.train.lr for run in started] == [1, 2, 4, 4, 2]


def test_a_corner_is_extended_in_both_keys_unless_the_code_has_changed(study, tmp_path):
    code = "@dataclass\nclass Mine(Method):\n    strength: float = 1.0"
    _, folder, method = write_plugin(tmp_path, code)
    grid = (method, "method.strength=1,10", "train.lr=1,2", f"output_dir={study.output_dir}")
    [contest] = contests_of(*grid, config_dirs=[folder])
    for op, candidate in enumerate(contest.candidates):
        finish(candidate.trials[0], op)
    added = _extend([contest])
    found = [(run.settings.method.algorithm["strength"], run.settings.train.lr) for run in added]
    assert found == [(100, 1), (100, 2), (1, 4), (10, 4), (100, 4)]

    for op, run in enumerate(added):
        finish(run, 10 + op)
    write_plugin(tmp_path, f"{code}\nOTHER = 1")
    with pytest.raises(UserError, match="has changed since its grid ran"):
        _extend([contest])


def test_ranking_by_the_mean_with_ties_and_edges(study):
    grid = ("method=ewc", "method.strength=0,1,2", "train.lr=1,2", "seed=1,2", f"output_dir={study.output_dir}")
    [contest] = contests_of(*grid, rank_on_all=True)
    for candidate, scores in zip(contest.candidates, [(90, 0), (50, 60), (60, 50), *[(0, 70)] * 3], strict=True):
        for run, op in zip(candidate.trials, scores, strict=True):
            finish(run, op)
    ranking = Ranking(contest)
    assert ranking.winner.values == {"method.strength": 0, "train.lr": 2}
    tie, edge = ranking.lines()[-2:]  # none for the strength, which cannot be below 0
    assert "2 settings tie" in tie and "train.lr=2 " in edge
    assert ranking.lines()[2].split() == ["0", "2", "55.00", "0.00", "winner"]


@pytest.mark.parametrize(
    ("grid", "options", "expected"),
    [
        ("method=none,olora seed=1,2", {}, {"method=none": (4, 1, 2), "method=olora": (12, 1, 2)}),
        ("method=olora train.lr=1e-3", {}, {"method=olora": (3, 1, 1)}),
        ("method=olora train.lr=1,2", {}, {"method=olora": (2, 1, 1)}),
        ("method=olora train.lr=1,2", {"add_defaults": True}, {"method=olora": (6, 1, 1)}),
        ("method=none,olora method.strength=1,2", {}, {"method=none": (4, 1, 1), "method=olora": (8, 1, 1)}),
        ("method=olora method.strength=1,2 train.lr=1", {}, {"method=olora": (2, 1, 1)}),
        ("method=ewc+mix method.strength=10 train.lr=1", {}, {"method=ewc+mix": (1, 0, 1)}),
        ("method=ewc method.ewc.strength=10 train.lr=1", {}, {"method=ewc": (1, 0, 1)}),
        ("method=osft lora.r=4,8 train.lr=1", {}, {"method=osft adapter=full": (3, 1, 1)}),
        ("method=none train.lr=1", {}, {"method=none": (1, 0, 1)}),
        ("method=none schedule=gate train.lr=1", {}, {"method=none schedule=gate": (3, 1, 1)}),
        ("method=none train.lr=1,2 stream=demo,superni order=all", {}, {"method=none": (2, 2, 5)}),
        ("method=end method.match=fixed lambda=1,2", {}, {"method=end method.match=fixed": (8, 1, 1)}),
        (
            "method=none train.lr=1,2 lora.r=2,4",
            {"each": ["lora.r"]},
            {"method=none lora.r=2": (2, 1, 1), "method=none lora.r=4": (2, 1, 1)},
        ),
        (
            "method=none train.lr=1,2 eval.limit=2,4",
            {},
            {"method=none eval.limit=2": (2, 1, 1), "method=none eval.limit=4": (2, 1, 1)},
        ),
    ],
)
def test_candidates_with_their_trials_and_final_runs(grid, options, expected):
    found = {
        contest.name: (len(contest.candidates), len(contest.candidates[-1].trials), len(contest.candidates[-1].finals))
        for contest in contests_of(*grid.split(), **options)
    }
    assert found == expected


@pytest.mark.parametrize("grid", ["", "train.lr=1e-4,1e-3", "train.lr=1e-3"])
def test_a_control_is_not_tuned_apart_from_its_reference(study, capsys, grid):
    arguments = study.arguments("method=gate,uniform", "method.match=gate", *grid.split())
    assert "cannot be tuned apart" in refusal(capsys, ["tune", *arguments])


def test_a_dry_run_counts_the_grid_and_the_final_runs(study, capsys):
    settings = ("method=none,olora", "seed=1,2", "dry_run=true", "launcher.estimate=false", "model.path=not/fetched")
    assert main(["tune", *study.arguments(*settings)]) == 0
    assert f"{4 + 12 + 2 * 2} runs would start" in capsys.readouterr().out and not study.output_dir.exists()


def test_held_out_probes_leave_every_method_the_same_examples():
    contests = contests_of("method=none,forecast", "train.lr=1,2", "data.holdout=8", "eval.limit=null", holdout=20)
    for candidate in (contest.candidates[0] for contest in contests):
        trial, final = candidate.trials[0].settings, candidate.finals[0].settings
        assert (trial.data.holdout, trial.eval.limit, final.data.holdout, final.eval.limit) == (20, 10, 8, None)


def test_no_evaluated_row_of_an_own_task_is_in_the_holdout(study, tmp_path, capsys):
    for task in "ab":  # with no test file, so the evaluated rows are set aside from these
        rows = [json.dumps({"input": f"{task} {row}", "output": "yn"[row % 2]}) for row in range(40)]
        write(tmp_path / "tasks" / task / "train.jsonl", "\n".join(rows))
    own = ("stream=files", f"stream.path={tmp_path / 'tasks'}", "eval.limit=null", "train.epochs=1", "method=none")
    assert main(["tune", "--holdout=24", "--extend=0", *study.arguments(*own, "train.lr=1e-3,2e-3")]) == 0
    ids = {
        run.path.parent.name: {row["id"] for rows in run.predictions.values() for row in rows}
        for run in study.finished()
    }
    assert len(ids["tuned-holdout"]) == 48 and ids["tuned"] and not ids["tuned"] & ids["tuned-holdout"]
    assert "leaves few rows to train on in a (" in capsys.readouterr().out


def test_every_built_in_method_offers_a_valid_grid():
    composer, typed = Composer(), [f"method={','.join(options_in('method'))}", "data.holdout=8", "train.lr=1e-3"]
    for point in expand(composer, [*QUICK, *typed], multirun=True).points:
        axes = [word for word in (point.settings.method.default_grid or "").split() if "train.lr" not in word]
        assert len(_candidates(composer, "", [point], (), add=False)) == math.prod(it.count(",") + 1 for it in axes)


def test_a_group_that_changes_the_seed_is_not_tuned(study, tmp_path, capsys):
    for seed in (1, 2):
        write(tmp_path / "setup" / f"s{seed}.yaml", f"# @package _global_\nseed: {seed}")
    assert "--each" in refusal(capsys, ["tune", "-cd", tmp_path, *study.arguments("method=none", "+setup=s1,s2")])
    contests = contests_of("method=none", "+setup=s1,s2", config_dirs=[tmp_path], each=["setup"])
    assert [contest.name for contest in contests] == ["method=none setup=s1", "method=none setup=s2"]


def test_a_users_method_offers_a_grid_that_is_no_part_of_its_runs(study, tmp_path, capsys):
    def offering(grid):
        code = "@dataclass\nclass Mine(Method):\n    strength: float = 1.0"
        return write_plugin(tmp_path, code, f"_target_: my_method.Mine\ndefault_grid: {grid}")

    offering("null")
    [plain] = plan("method=mine", config_dirs=[tmp_path / "conf"])
    for grid, rates in {"null": [1e-4, 3e-4, 1e-3, 3e-3], "train.lr=1,2": [1, 2]}.items():
        offering(grid)
        [contest] = contests_of("method=mine", "recipe=paper", config_dirs=[tmp_path / "conf"])
        assert [candidate.values for candidate in contest.candidates] == [{"train.lr": rate} for rate in rates]
    offering("method.strength=range(3)")
    [contest] = contests_of("method=mine", "train.lr=1", config_dirs=[tmp_path / "conf"])
    assert [candidate.values for candidate in contest.candidates] == [{"method.strength": n} for n in range(3)]
    [offered] = plan("method=mine", config_dirs=[tmp_path / "conf"])
    assert (offered.hash, offered.resolved) == (plain.hash, plain.resolved)
    for grid, words in {
        "method.strenght=1,2": "method.strenght, which is no key",
        "method.strength=1,high": "method.strength=high is not valid",
        "seed=1,2": "would not compare",
        "eval.split=dev,test": "would not compare",
        "{train.lr: [1, 2]}": "method.default_grid",
    }.items():
        assert words in refusal(capsys, ["tune", *study.arguments(*offering(grid))])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("eval.split=holdout data.holdout=8", "where the winners run"),
        ("--each train.rl train.lr=1,2", "Did you mean 'train.lr'"),
        ("--holdout 0", "from 1 up"),
        ("--extend -1", "from 0 up"),
        ("--holdout 5000", "data.holdout=5000"),
    ],
)
def test_bad_input(study, capsys, arguments, words):
    assert words in refusal(capsys, ["tune", *study.arguments("method=none", *arguments.split())])
    assert not study.output_dir.exists()


def test_a_second_stream_keeps_the_first_ones_ranking_and_winner(study, scripted, capsys):
    scripted[0].update({(split, rate): rate for split in ("holdout", "dev") for rate in (1, 2, 3)})
    for more in (["train.lr=1,2"], ["train.lr=1,3", "stream.name=other"], ["train.lr=1,2"]):
        assert main(["tune", "--extend=0", *study.arguments("method=none", *more)]) == 0
    assert "Move them out" not in capsys.readouterr().out
    kept = (study.output_dir / "tuned" / "tuning" / "none.txt").read_text()
    assert kept.count("== demo, ") == kept.count("== other, ") == 1 and kept.count("winner\n") == 2


def test_a_setting_that_fails_twice_alike_loses(study, scripted, capsys):
    scores, _ = scripted
    scores |= {("holdout", 1e-3): 50, ("dev", 1e-3): 40}
    arguments = ["tune", "--extend=0", *study.arguments("method=none", "train.lr=1e-3,2e-3")]
    assert [main(arguments), main(arguments)] == [1, 0]
    assert re.search(r"0.002 +failed twice\n", output := capsys.readouterr().out) and "Out of memory." in output


def test_a_signal_during_the_last_trials_last_piece_of_work_stops_the_tuning(study, monkeypatch):
    stop_after(monkeypatch, 2 * (1 + 1 + 1 + 1))  # each trial's start, its step, its end and its score
    short = "stream.orders=[[mood]]", "train.limit=4", "train.epochs=1"
    assert main(["tune", *study.arguments(*short, "method=none", "train.lr=1e-3,2e-3"), "--holdout=1"]) == 143
    assert [run.path.parent.name for run in study.finished()] == ["tuned-holdout"] * 2


@pytest.mark.parametrize(("grid", "winner", "steps"), [("1,2", 0, []), ("2,6", 0, [1]), ("0.25,0.5", 1, [])])
def test_a_grid_does_not_grow_from_blocks_to_shares_of_the_depth_or_back(grid, winner, steps):
    [contest] = contests_of("method=none", "train.lr=1", f"lora.layers={grid}")
    assert list(contest.beyond(contest.candidates[winner]).values()) == steps
