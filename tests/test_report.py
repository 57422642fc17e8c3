"""The report's page, and what its figures show. Figures are inspected before they are saved, which is slow."""

import io
import re

import matplotlib
import numpy as np
import pytest
from made_up import MadeUp, Tables
from matplotlib.image import imread

from cl_sweep.report import figures, html
from cl_sweep.report.comparisons import Question
from cl_sweep.report.output import make_sections

ENDS = [[60, None, None], [None, 70, None], [50, 65, 90]]


@pytest.fixture
def runs(tmp_path):
    return MadeUp(tmp_path / "runs")


def drawn(runs):
    [section] = make_sections(runs.groups(), Question(None, "op", 1, "pair"), published=False)
    looks = figures.method_looks(section.group.runs)
    return {each.name: each for each in html.draw(section, "s", looks)}


def heights(panel):
    """Of the lines that have error bars."""
    return [[None if np.isnan(y) else pytest.approx(y) for y in bars[0].get_ydata()] for bars in panel.containers]


def test_a_built_in_method_looks_the_same_beside_any_others_and_no_two_rows_share_a_colour(runs):
    runs.add("olora", 50)
    alone = figures.method_looks(runs.groups()[0].runs)
    for method in "none", "ewc", "mine":
        runs.add(method, 60)
    runs.add("olora", 70, label="olora, stronger", settings={"method.strength": 5})
    among = figures.method_looks(runs.groups()[0].runs)
    assert among["olora"] == alone["olora"]
    assert len({look["color"] for look in among.values()}) == 5


def test_the_page_opens_with_the_problems_and_the_verdicts_and_not_with_a_larger_tuning_grid(tmp_path, capsys):
    tables = Tables(tmp_path, capsys)
    tables.runs.add_seeds("baseline", [[[50]], [[51]], [[52]]], tasks="a", warnings=["<script>leak</script>"])
    tables.runs.add_seeds("m", [[[60]], [[62]], [[63]]], tasks="a")
    tables.runs.add("damaged", [[None]], tasks="a")
    tables.runs.add_seeds("trial", [[[60]]] * 7, tasks="a", settings={"eval.split": "holdout"})
    tables.of_runs("--report")
    page = tables.text("report.html")
    opening = page.split("<details")[0]
    assert "<b>Better:</b> m." in opening and "Left out" in opening
    assert re.findall(r'<img alt="([^"]*)', opening) == ["s: OP against baseline"]
    assert page.count("&lt;script&gt;leak") == 1 and "<script" not in page


def test_panels_side_by_side_show_the_same_seeds(runs):
    for seed, op in ((1, 10), (42, 20), (7, 60)):
        runs.add("first", op, seed=seed)
    runs.add("second", 30, seed=42)
    found = drawn(runs)
    assert [panel.images[0].get_array()[-1, 0] for panel in found["scores"].figure.axes[:2]] == [20, 30]
    assert found["forgetting"].figure.get_suptitle() == "order 1 with seed 42"
    [panel] = found["forgetting_more_seeds"].figure.axes
    lowest = panel.collections[0].get_segments()[-1][0, 1]
    assert heights(panel)[0] == [90, 90, 30] and lowest == pytest.approx(30 - np.std([10, 20, 60], ddof=1))


def test_a_method_that_has_barely_begun_does_not_cost_the_curves_their_seeds(runs):
    for method in "abc":
        runs.add_seeds(method, (10, 20, 30))
    runs.add("new", 50, seed=1)
    curves = drawn(runs)["curves"]
    assert heights(curves.figure.axes[0]) == [[90, 90, 20]] * 3 and "Not shown: new." in curves.caption


def test_no_line_passes_through_a_stage_that_was_not_evaluated(runs):
    runs.add("ends", ENDS)
    runs.add("joint", [[70, 80, 90]], held_out_scores={"x": [50, 40]})
    whole = [[60, 35, 99], [80, 70, 38], [50, 65, 90]]
    runs.add("whole", whole, zero_shot=[20, 30, 40], held_out_scores={"x": [50, 49, 48, 47]})
    found = drawn(runs)
    ends, whole = found["forgetting"].figure.axes
    assert heights(ends) == [[60, None, 50], [70, 65], [90]] and heights(whole) == [[60, 80, 50], [70, 65], [90]]
    assert [list(line.get_ydata()) for line in whole.lines[1::2]] == [[20, 60], [30, 35, 70], [40, 99, 38, 90]]
    assert heights(found["curves"].figure.axes[0]) == [[60, None, 205 / 3], [None, None, 80], [60, 75, 205 / 3]]
    assert heights(found["held_out"].figure.axes[0]) == [[50, None, None, 40], [50, 49, 48, 47]]


def test_each_cue_is_a_line_over_lambda_and_the_baseline_a_level(runs):
    runs.add("baseline", 40)
    for cue, weight, op in [("kl", 10, 52), ("kl", 0.5, 50), ("perf", 2, 45)]:
        summary = {"cue": cue, "lambda": weight}
        runs.add("fixed", op, label=f"{cue} λ={weight}", schedule=summary, settings={"method.own": summary})
    [panel] = drawn(runs)["lambda"].figure.axes
    assert [bars[0].get_xydata().tolist() for bars in panel.containers] == [[[0.5, 50], [10, 52]], [[2, 45]]]
    assert list(panel.lines[0].get_ydata()) == [40, 40]


def test_long_names_and_legends_are_not_clipped(runs):
    for number in range(8):
        runs.add(f"{'W' * 30} is the very long label of the method with the number {number}", [[50]], tasks="a")
    with matplotlib.rc_context(figures.STYLE):
        image = imread(io.BytesIO(html._saved(drawn(runs)["cost"].figure)["png"]))
    assert all((edge == 1).all() for edge in (image[:4], image[-4:], image[:, :4], image[:, -4:]))
    assert image.shape[0] > 540 + 4 * 3 * 15  # the panel, and labels of three lines


def test_seeds_with_other_held_out_tasks_are_all_drawn(runs):
    runs.add("baseline", 50, seed=1)
    for seed, task in ((2, "g"), (3, "k")):
        runs.add("baseline", 50, seed=seed, held_out_scores={task: [50, 40, 30, 20]})
    found = drawn(runs)
    assert [found[name].title[-1] for name in ("held_out", "held_out_2")] == ["g", "k"] and "scores" in found


def test_the_line_over_lambda_rises_in_lambda_for_a_schedule_that_was_added(runs):
    for weight in (2, 4, 16):
        keys = {"label": f"EWC + KL λ={weight}", "added_schedule": "fixed", "schedule": {"cue": "kl", "lambda": weight}}
        runs.add("ewc", 50, settings={"method.weight": weight}, **keys)
    assert list(drawn(runs)["lambda"].figure.axes[0].lines[0].get_xdata()) == [2, 4, 16]
