"""The product as it is installed, away from the checkout."""

import os
import shutil
import subprocess
import sys

from helpers import QUICK, ROOT


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_an_installed_copy_runs_a_sweep_and_prints_its_tables(tmp_path):
    project, site, empty = tmp_path / "project", tmp_path / "site", tmp_path / "empty"
    shutil.copytree(
        ROOT,
        project,
        ignore=lambda folder, names: [
            name for name in names if name == "outputs" or (name[0] == "." and name != ".gitignore")
        ],
    )
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", project)
    [requirement] = (tmp_path / "dist").glob("*.whl")
    call(sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--target", site, requirement)
    assert {path.name for path in site.iterdir() if not path.name.endswith(".dist-info")} == {"bin", "cl_sweep"}

    empty.mkdir()
    installed = {"cwd": empty, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert call(
        sys.executable, "-c", "from cl_sweep.compose.files import CONF; print(CONF)", **installed
    ).strip() == str(site / "cl_sweep" / "conf")
    call(site / "bin" / "cl-sweep", "--multirun", *QUICK, "method=baseline,gate", **installed)
    assert "Combined gate" in call(sys.executable, "-m", "cl_sweep", "tables", "--published", **installed)
