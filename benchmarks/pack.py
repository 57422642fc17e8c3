"""python -m benchmarks.pack: all that `make gpu-check` needs besides torch and transformers, in one file."""

import argparse
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks.gpu_check import PACK, ROOT
from benchmarks.streams import STREAMS
from cl_sweep.compose.composer import Composer
from cl_sweep.compose.grid import expand
from cl_sweep.data.streams import Sources
from cl_sweep.errors import UserError
from cl_sweep.model.files import fetch_tokenizer
from cl_sweep.model.loading import load_tokenizer

# What a run and the GPU's tests import, less what torch and transformers bring. The tables' libraries would not fit.
PACKAGES = """
peft accelerate psutil hydra-core omegaconf pydantic pydantic_core annotated-types typing-inspection typing_extensions
submitit cloudpickle nltk absl-py six joblib defusedxml
pytest pytest-xdist execnet pluggy iniconfig hypothesis sortedcontainers
"""
WITHOUT_WHEELS = ("antlr4-python3-runtime", "rouge_score")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the version on the GPU's machine")
    version = parser.parse_args().python
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        install += ["--constraint", str(ROOT / "constraints.txt"), "--target", str(folder / "packages")]
        platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in (12, 17, 28)]
        foreign = ["--only-binary=:all:", f"--python-version={version}", *platforms, "--upgrade"]
        subprocess.run([*install, *WITHOUT_WHEELS], check=True)  # both are plain Python
        subprocess.run([*install, *foreign, *PACKAGES.split()], check=True)

        os.environ["CL_SWEEP_CACHE"] = str(folder / "cache")
        words = [f"stream={','.join(STREAMS)}", "eval.split=dev", "model=smollm2_135m"]
        for point in expand(Composer(), words, multirun=True).points:
            Sources().load(point.settings, Sources().checksums(point.settings))
        tokenizer = load_tokenizer(fetch_tokenizer(point.settings.model, folder / "cache"))
        tokenizer.save_pretrained(folder / "tokenizer")
        with tarfile.open(PACK, "w:gz") as archive:
            archive.add(folder, ".")
    print(f"{PACK} has {PACK.stat().st_size / 1e6:.0f} MB. Copy it with the tree, and run `make gpu-check` there.")


if __name__ == "__main__":
    try:
        main()
    except (UserError, subprocess.CalledProcessError) as error:
        sys.exit(f"Error: {error}")
