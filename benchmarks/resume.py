"""python -m benchmarks.resume [key=value ...]: a run that is killed and resumed ends as one that was left alone."""

import subprocess
import sys
import time
from pathlib import Path

from benchmarks.sample import plan
from cl_sweep.train.check import first_difference

SETTINGS = ["method=gate", "clock.calibration_steps=4"]
SETTINGS += ["train.limit=128", "train.epochs=3", "eval.limit=32"]


def main() -> None:
    whole, killed = ([*SETTINGS, *sys.argv[1:], f"study={study}"] for study in ("whole", "killed"))
    folders = [plan(*words).folder for words in (whole, killed)]
    command = [sys.executable, "-m", "cl_sweep"]
    with subprocess.Popen([*command, *whole], stdout=subprocess.DEVNULL):
        with subprocess.Popen([*command, *killed, "checkpoint.seconds=0.2"], stdout=subprocess.DEVNULL) as process:
            while process.poll() is None and not _has_replayed(folders[1].trace_path):
                time.sleep(0.02)
            process.kill()
        resumed = subprocess.run([*command, *killed], stdout=subprocess.PIPE, text=True, check=True).stdout
    said = next((line for line in resumed.splitlines() if line.startswith("Resuming")), None)
    if said is None:
        sys.exit("The run was not killed in its middle, so nothing is shown.")
    if difference := first_difference(*folders):
        sys.exit(f"{said}. The resumed run differs: {difference}.")
    print(f"{said}. The trace, the predictions and the adapter equal those of a run that was left alone, bit for bit.")


def _has_replayed(trace: Path) -> bool:
    return trace.is_file() and '"replay"' in trace.read_text()


if __name__ == "__main__":
    main()
