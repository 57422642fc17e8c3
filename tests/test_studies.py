"""A folder whose studies.yaml says how to make its tables."""

import pandas as pd
import pytest
from helpers import refusal, write
from made_up import MadeUp, Tables

from cl_sweep.cli import main


@pytest.fixture
def tables(tmp_path, capsys):
    tables = Tables(tmp_path, capsys)
    for name, lift in (("first", 1), ("second [new]", 10)):
        runs = MadeUp(tables.runs.root / name)
        runs.add_seeds("baseline", (50, 52, 54))
        runs.add_seeds("m", (50 + lift, 52.1 + lift, 53.9 + lift))
    return tables


def comparison(tables, study):
    [row] = pd.read_csv(tables.out / study / "comparisons.csv").itertuples()
    return row.method, round(row.difference, 6), row.verdict


def test_each_study_has_its_own_runs_options_and_folder(tables):
    listed = "\ufefffirst:\r\n  margin: 2\r\nsecond [new]:\r\nturned:\r\n  runs: sec*\r\n  baseline: m\r\n  unit: ~\r\n"
    write(tables.runs.root / "studies.yaml", listed)
    assert "Duplicate" not in tables.of_runs()
    assert comparison(tables, "first") == ("m", 1, "better, within the margin")
    assert comparison(tables, "second [new]") == ("m", 10, "better")
    assert comparison(tables, "turned") == ("baseline", -10, "worse")


def test_a_pattern_matches_exported_runs_as_it_does_folders(tables, tmp_path):
    assert main(["export", str(tables.runs.root), str(tmp_path / "public")]) == 0
    write(tmp_path / "public" / "studies.yaml", "first:\nall: {runs: first/*}\nsome: {runs: ['sec*/000[14]']}")
    assert "Duplicate" not in tables(tmp_path / "public")
    assert comparison(tables, "first") == comparison(tables, "all") == ("m", 1, "better")
    assert comparison(tables, "some") == ("m", 10, "cannot tell")


def test_a_typed_option_holds_for_every_study(tables):
    write(tables.runs.root / "studies.yaml", "first: {margin: 2}")
    tables.of_runs("--margin", "0.5")
    assert comparison(tables, "first") == ("m", 1, "better")


@pytest.mark.parametrize(
    ("listed", "cause"),
    [
        ("", "should hold the names of studies"),
        ("- first", "should hold the names of studies"),
        ("first: [", "not valid YAML"),
        ("first:\nfirst:", "stands twice"),
        ("third:", "matches 'third'"),
        ("first: {runs: [first, thrid]}", "matches 'thrid'"),
        ("first: {margn: 2}", "margn"),
        ("first: {margin: 0}", "first.margin"),
        ("../up: {runs: first}", "one folder"),
    ],
)
def test_a_fault_in_the_file_is_named_before_anything_is_written(tables, capsys, listed, cause):
    write(tables.runs.root / "studies.yaml", listed)
    message = refusal(capsys, ["tables", str(tables.runs.root)])
    assert "studies.yaml" in message and cause in message
    assert not (tables.runs.root / "tables").exists()
