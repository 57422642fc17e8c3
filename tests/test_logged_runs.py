"""The table of our runs beside those that O-LoRA's authors logged."""

import json

import pytest
from helpers import write
from made_up import Tables

THEIRS = {"stream": "olora", "recipe": "olora", "model": "t5-large", "tasks": ["yelp", "amazon"]}


@pytest.fixture
def tables(tmp_path, capsys):
    return Tables(tmp_path, capsys)


def test_each_score_and_each_whole_ten_steps_meet_their_published_figure(tables):
    for seed, first in ((1, 59), (2, 61)):
        folder = tables.runs.add("olora", [[first, None], [62, 58]], seed=seed, **THEIRS)
        steps = [("yelp", step) for step in range(1, 20)] + [("amazon", 30)] * 10
        events = [{"event": "step", "task": task, "loss": loss} for task, loss in steps]
        write(folder.trace_path, "".join(json.dumps(event) + "\n" for event in events))
    tables.runs.add("none", [[50, None], [40, 30]], seed=1, **THEIRS)
    tables.runs.add("ewc", 50, seed=1, **THEIRS)
    shown = tables.of_runs("--published")
    assert tables.rows("logged_runs", "method", "measure", "ours", "published", "runs") == [
        ["none", "score on yelp after yelp", 50, 61.57, 1],
        ["none", "score on yelp after amazon", 40, 62.57, 1],
        ["none", "score on amazon after amazon", 30, 59.92, 1],
        ["olora", "score on yelp after yelp", 60, 60.57, 2],
        ["olora", "score on yelp after amazon", 62, 63.51, 2],
        ["olora", "score on amazon after amazon", 58, 60.79, 2],
        ["olora", "loss on yelp, steps 1 to 10", 5.5, 4.2316, 2],
        ["olora", "loss on amazon, steps 1 to 10", 30, 24.47, 2],
    ]
    assert "60.00 60.57 -0.57 2" in shown and "5.50 4.23 +30% 2" in shown
    assert "has no whole trace" in shown and "Qwen3" not in shown


@pytest.mark.parametrize("other", [{"model": "t5-small"}, {"recipe": "paper"}, {"tasks": ["amazon", "yelp"]}])
def test_a_run_of_another_protocol_is_not_compared(tables, other):
    tables.runs.add("olora", 50, **THEIRS | other)
    assert "logged runs" not in tables.of_runs()


def test_the_first_task_alone_is_compared(tables):
    tables.runs.add("inclora", [[60]], **THEIRS | {"tasks": ["yelp"]})
    assert "inclora score on yelp after yelp 60.00 60.57 -0.57 1" in tables.of_runs()
