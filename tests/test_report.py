"""The report's opening, and what its figures show. Figures are inspected before they are saved, which is slow."""

import io
import re
from itertools import combinations

import matplotlib
import numpy as np
import pytest
from helpers import options_in
from made_up import MadeUp, Tables
from matplotlib.colors import to_rgb
from matplotlib.image import imread

from cl_sweep.report.comparisons import Question
from cl_sweep.report.figures import draw, methods, tasks
from cl_sweep.report.figures.style import STYLE, method_looks
from cl_sweep.report.findings import findings
from cl_sweep.report.folders import read_folders
from cl_sweep.report.groups import make_groups
from cl_sweep.report.sections import make_section
from cl_sweep.store.folder import find_runs

ENDS = [[60, None, None], [None, 70, None], [50, 65, 90]]


@pytest.fixture
def runs(tmp_path):
    return MadeUp(tmp_path / "runs")


def section_of(runs):
    [group] = make_groups(read_folders(find_runs(runs.root))[0])
    return make_section(group, Question(None, "op", 1, "pair"), published=False)


def drawn(make, runs):
    group = section_of(runs).group
    arguments = (group.rows,) if make is tasks.task_figures else (group.rows, method_looks(group.runs))
    return {each.name: each for each in make(*arguments)}


def heights(panel):
    return [[None if np.isnan(y) else y for y in line.get_ydata()] for line in panel.lines]


def test_the_findings_follow_from_the_runs(runs):
    runs.add_seeds("baseline", [50] * 4)
    runs.add_seeds("good", [60, 61, 62, 63])
    runs.add_seeds(
        "bad, really", [41, 40, 42, 43], cost={kind: {"tokens": 0, "seconds": 0} for kind in ("replay", "probe")}
    )
    runs.add_seeds("same", [50.1, 49.9, 50.05, 49.95])
    runs.add_seeds("noisy", [53, 49, 49, 49])
    runs.add("lonely", 99, seed=1)
    assert findings(section_of(runs))["s"] == [
        "good has the highest OP, 61.50, of 5 methods on order 1 with seeds 1, 2, 3, 4. "
        "The runs show every other one to be lower.",
        "Better than baseline in OP: good, +11.50 (95% interval +9.45 to +13.55).",
        "Worse than baseline in OP: “bad, really”, -8.50 (95% interval -10.55 to -6.45).",
        "Equivalent to baseline, within ±1: same.",
        "The runs cannot tell whether lonely and noisy differ from baseline.",
        "With 80% power, they could have shown a difference of 6.9 points. "
        "To show the margin of 1 would take about 44 more pairs of runs.",
        "1 comparison has no test, which needs at least 3 pairs of runs whose differences vary.",
        "The amount of replay differs too for “bad, really”, and may explain the difference.",
    ]


def test_the_page_opens_with_the_findings_and_folds_the_details(tmp_path, capsys):
    tables = Tables(tmp_path, capsys)
    tables.runs.add_seeds("baseline", [[[50]], [[51]], [[52]]], tasks="a", warnings=["<script>leak</script>"])
    tables.runs.add_seeds("m", [[[60]], [[62]], [[63]]], tasks="a")
    tables.runs.add("damaged", [[None]], tasks="a")
    tables.of_runs("--report")
    page = tables.text("report.html")
    opening, rest = page.split("<h2>Contents</h2>")
    assert "Better than baseline in OP: m, +10.67" in opening and "1 run was left out" in opening
    assert re.findall(r'<img alt="([^"]*)', opening) == ["s: OP against baseline"] and "<table" not in opening
    assert page.count("&lt;script&gt;leak") == 1 and "<script" not in page
    unfolded = re.sub(r"<details>.*?</details>", "", rest, flags=re.DOTALL)
    assert unfolded.count("<table") == 1 < rest.count("<table") and "<img" not in unfolded
    assert set(re.findall(r'href="#([^"]*)', page)) <= set(re.findall(r'id="([^"]*)', page))


def test_the_findings_name_training_settings_that_differ(runs):
    runs.add_seeds("baseline", [50, 51, 52])
    runs.add_seeds("m", [60, 62, 63], settings={"lora.r": 64})
    assert "The methods also differ in lora.r" in findings(section_of(runs))["s"][-1]


def test_the_page_opens_with_the_results_and_not_with_a_larger_tuning_grid(tmp_path, capsys):
    tables = Tables(tmp_path, capsys)
    tables.runs.add("final", [[50]], tasks="a")
    tables.runs.add_seeds("trial", [[[60]], [[62]]], tasks="a", settings={"eval.split": "holdout"})
    tables.of_runs("--report")
    assert re.findall(r"(\w+) has a mean OP", tables.text("report.html"))[0] == "final"


def test_panels_side_by_side_show_the_same_seeds(runs):
    for seed, op in ((1, 10), (42, 20), (7, 60)):
        runs.add("first", op, seed=seed)
    runs.add("second", 30, seed=42)
    figures = drawn(tasks.task_figures, runs)
    assert [panel.images[0].get_array()[-1, 0] for panel in figures["scores"].figure.axes[:2]] == [20, 30]
    assert figures["forgetting"].figure.get_suptitle() == "order 1 with seed 42"
    [panel] = figures["forgetting_more_seeds"].figure.axes
    band = panel.collections[0].get_paths()[0].vertices[:, 1]
    assert heights(panel)[0] == [90, 90, 30] and band.min() == pytest.approx(30 - np.std([10, 20, 60], ddof=1))


def test_a_method_that_has_barely_begun_does_not_cost_the_curves_their_bands(runs):
    for method in "abc":
        runs.add_seeds(method, (10, 20, 30))
    runs.add("new", 50, seed=1)
    curves = drawn(methods.curves, runs)["curves"]
    assert heights(curves.figure.axes[0]) == [[90, 90, 20]] * 3 and "Not shown: new." in curves.caption


def test_no_line_passes_through_a_stage_that_was_not_evaluated(runs):
    runs.add("ends", ENDS)
    runs.add("joint", [[70, 80, 90]], held_out_scores={"x": [50, 40]})
    whole = [[60, 35, 99], [80, 70, 38], [50, 65, 90]]
    runs.add("whole", whole, zero_shot=[20, 30, 40], held_out_scores={"x": [50, 49, 48, 47]})
    ends, whole = drawn(tasks.task_figures, runs)["forgetting"].figure.axes
    assert heights(ends) == [[60, None, 50], [70, 65], [90]]
    assert heights(whole) == [[60, 80, 50], [20, 60], [70, 65], [30, 35, 70], [90], [40, 99, 38, 90]]
    curves = drawn(methods.curves, runs)
    assert heights(curves["curves"].figure.axes[0]) == [[60, None, 205 / 3], [None, None, 80], [60, 75, 205 / 3]]
    assert heights(curves["held_out"].figure.axes[0]) == [[50, None, None, 40], [50, 49, 48, 47]]


def test_colours_are_distinct_and_a_method_keeps_its_own(runs):
    for method in [*options_in("method"), "mine", "yours"]:
        runs.add(method, 50)
    runs.add("olora", 50, label="olora + gate", added_schedule="gate", settings={"method.schedule": {}})
    everything = section_of(runs).group.runs
    looks = method_looks(everything)
    colours = [np.array(to_rgb(look.color)) for look in looks.values()]
    assert len(colours) > 25 and min(np.linalg.norm(a - b) for a, b in combinations(colours, 2)) > 0.12
    for run in everything:
        if run.label in options_in("method"):
            assert method_looks([run])[run.label] == looks[run.label]


def test_long_names_and_legends_are_not_clipped(runs):
    for number in range(25):
        runs.add(f"{'W' * 30} is the very long label of the method with the number {number}", 50 + number)
    with matplotlib.rc_context(STYLE):
        _, png, _ = draw.saved(drawn(methods.cost, runs)["cost"].figure)
    image = imread(io.BytesIO(png))
    assert all((edge == 1).all() for edge in (image[:4], image[-4:], image[:, :4], image[:, -4:]))
    assert image.shape[0] > 25 * 3 * 15  # each label has three lines
