"""python -m benchmarks [--gpu] [--only PART] [key=value ...]"""

import argparse
import os
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import torch

from benchmarks.compare import compare
from benchmarks.frozen import measure_frozen_layers
from benchmarks.growth import measure_growth
from benchmarks.memory import measure_memory
from benchmarks.methods import measure_methods
from benchmarks.options import compare_options
from benchmarks.qwen3 import save_random_qwen3
from benchmarks.sample import plan
from benchmarks.shares import measure_profile
from benchmarks.streams import STREAMS, measure_run, measure_streams
from cl_sweep.errors import UserError
from cl_sweep.model.device import choose_device, gpu_kernels
from cl_sweep.provenance import library_versions

PARTS = ("compare", "streams", "frozen", "growth", "methods", "memory", "profile", "options", "run")
USUAL_PARTS = PARTS[:4]


def main() -> None:
    parser = argparse.ArgumentParser(description="Compares cl_sweep with Trainer and PEFT. See docs/performance.md.")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as for a run, such as model.precision=bf16")
    parser.add_argument("--gpu", action="store_true", help="Qwen3-0.6B's shape with random weights, and larger samples")
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--stream", choices=STREAMS, action="append", help="whose probes are timed (default: all)")
    parser.add_argument("--rounds", type=int, default=1, help="how often the comparison goes through the tasks")
    options = parser.parse_intermixed_args()
    overrides = [
        "model=smollm2_135m",
        "eval.split=dev",
        *(["compute.device=cuda"] if options.gpu else []),
        *options.overrides,
    ]
    # Given several GPUs, Trainer would multiply the batch by their number.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0" if options.gpu else "").split(",")[
        0
    ]
    parts = options.only or USUAL_PARTS

    with tempfile.TemporaryDirectory() as folder:
        run = plan(*overrides)
        device = choose_device(run.settings.compute.device)
        machine = torch.cuda.get_device_name(device) if device.type == "cuda" else _processor()
        print(f"{machine}, {run.settings.compute.threads or torch.get_num_threads()} threads, {library_versions()}")
        if options.gpu and not any(word.startswith(("model=", "model.path=")) for word in options.overrides):
            assert run.model_folder is not None
            save_random_qwen3(run.model_folder, Path(folder))
            overrides.append(f"model.path={folder}")
        if "compare" in parts:
            train_batches, score_batches, score_batch_size = (60, 2, 250) if options.gpu else (2, 2, 16)
            compare(plan(*overrides), train_batches, score_batches, score_batch_size, options.rounds)
        with gpu_kernels(run.settings.compute.deterministic) if device.type == "cuda" else nullcontext():
            if "streams" in parts:
                repeats = 10 if options.gpu else 1
                measure_streams(overrides, options.stream or STREAMS, repeats, project=options.gpu)
            if "frozen" in parts:
                measure_frozen_layers(overrides)
            if "growth" in parts:
                measure_growth()
            if "methods" in parts:
                measure_methods(overrides, steps=48 if options.gpu else 16)
            if "profile" in parts:
                measure_profile(plan(*overrides))
        if "memory" in parts:
            measure_memory(overrides)
        if "options" in parts:
            compare_options(overrides, steps=24 if options.gpu else 2, scored=160 if options.gpu else 16)
        if "run" in parts:
            measure_run([*overrides, f"output_dir={folder}"])


def _processor() -> str:
    return Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].strip("\t: ") or "CPU"


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"Error: {error}")
