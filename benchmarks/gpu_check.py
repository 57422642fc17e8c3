"""python -m benchmarks.gpu_check: tests and times cl_sweep on a GPU, in 10 minutes and without a network.

Each part is a process of its own, and this one imports only the standard library, so that a failure stops nothing else.
"""

import argparse
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACK = ROOT / "gpu-pack.tar.gz"
SECONDS = 570
TESTED = ("gpu", "learner", "engines", "interface", "routing", "state", "t5", "devices", "adapters")
TESTS = [f"tests/test_{name}.py" for name in TESTED]
# Without a GPU, the same steps take a narrow model and fewer examples.
REHEARSAL_SHAPE = ["vocab_size=49152", "hidden_size=64", "intermediate_size=64", "num_hidden_layers=2", "head_dim=8"]
REHEARSAL = ["compute.device=cpu", "compute.threads=1", "train.limit=32", "train.epochs=4", "eval.limit=16"]
REHEARSAL += ["clock.calibration_steps=4"]

Part = tuple[list[str], int]  # a module with its arguments, and its limit in seconds


def stages(folder: Path, is_rehearsal: bool) -> list[dict[str, Part]]:
    """The parts of a stage run at once. A part that is timed has the machine to itself."""
    model, workers = folder / "qwen3", min(8, os.cpu_count() or 1)
    settings = [f"model.path={model}", "eval.split=dev", f"output_dir={folder}", "launcher=local"]
    settings += [*REHEARSAL, "model.precision=bf16"] if is_rehearsal else ["compute.device=cuda"]
    shape, sizes = (REHEARSAL_SHAPE, []) if is_rehearsal else ([], ["--gpu"])
    return [
        {"model": (["benchmarks.qwen3", str(folder / "tokenizer"), str(model), *shape], 90)},
        {
            "tests": (
                ["pytest", "-q", "--tb=short", "-m", "gpu", f"-n{workers}", "-p", "no:cacheprovider", *TESTS],
                300,
            ),
            "doctor": (["cl_sweep", "doctor", *settings], 300),
            "resume": (["benchmarks.resume", *settings], 300),
        },
        {"options": (["benchmarks", *sizes, "--only", "options", *settings], 180)},
        {"run": (["benchmarks", *sizes, "--only", "run", *settings], 180)},
        {"streams": (["benchmarks", *sizes, "--only", "streams", *settings], 240)},
    ]


def run_part(command: list[str], seconds: float, environment: dict[str, str]) -> tuple[str, str]:
    """Its verdict, and what it printed."""
    started = time.monotonic()
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", *command], cwd=ROOT, env=environment, stdout=output, stderr=output, process_group=0
        )
        try:
            verdict = "FAILED" if process.wait(seconds) else "ok"
        except subprocess.TimeoutExpired:
            verdict = "OUT OF TIME"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its own children, which would disturb the timings
        output.seek(0)
        return f"{verdict} after {time.monotonic() - started:.0f} s", output.read()


def run_stages(plan: list[dict[str, Part]], environment: dict[str, str], report: Path) -> bool:
    """True if all parts passed. The report grows as they end."""
    deadline, has_passed = time.monotonic() + SECONDS, True
    report.write_text("")
    for stage in plan:
        with ThreadPoolExecutor() as pool:
            running = {
                name: pool.submit(run_part, command, min(seconds, deadline - time.monotonic()), environment)
                for name, (command, seconds) in stage.items()
            }
            for name, part in running.items():
                verdict, output = part.result()
                has_passed &= verdict.startswith("ok")
                print(f"{name}: {verdict}", flush=True)
                with report.open("a") as file:
                    file.write(f"===== {name}: {verdict}\n{output}\n")
    return has_passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-check.txt"))
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with a narrow model and a simulated GPU")
    parser.add_argument("--only", action="append", choices=[name for it in stages(ROOT, False)[1:] for name in it])
    options = parser.parse_args()
    if not PACK.is_file():
        sys.exit(f"Error: there is no {PACK.name}. Make it with `make gpu-pack`, on a machine with a network.")
    with tempfile.TemporaryDirectory() as name, tarfile.open(PACK) as archive:
        folder = Path(name)
        archive.extractall(folder, filter="data")
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(ROOT), str(folder / "packages")]),
            "PYTHONUNBUFFERED": "1",
            "CL_SWEEP_CACHE": str(folder / "cache"),
            "HF_HUB_OFFLINE": "1",
        }
        plan = [
            {name: part for name, part in stage.items() if name in ("model", *(options.only or stage))}
            for stage in stages(folder, options.rehearse)
        ]
        has_passed = run_stages(plan, environment, options.report)
    print(f"The report is {options.report}.")
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
