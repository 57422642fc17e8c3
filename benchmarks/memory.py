"""The peak memory of full fine-tuning: a whole run, with its checkpoints and evaluation, against Trainer's steps."""

import multiprocessing
import resource
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.contenders import USUAL, UsualStack
from benchmarks.sample import Sample, encoded_tasks, plan
from cl_sweep.errors import UserError
from cl_sweep.train.execute import execute
from cl_sweep.train.signals import StopRequest

STEPS = 3  # of each task. Adam's state exists from the second on.
JOB = ("recipe=small", "stream.orders=[[dbpedia,agnews]]", "train.epochs=1", "train.warmup_steps=0", "eval.limit=8")


def measure_memory(overrides: Sequence[str]) -> None:
    settings = [*JOB, f"train.limit={8 * STEPS}", "method=none", *overrides, "adapter=full"]
    ours, theirs = (_in_a_new_process(work, settings) for work in (_whole_run, _trainer))
    print(f"full fine-tuning peaks at {ours / 1e9:.2f} GB, which is {ours / theirs:.2f} times Trainer's", flush=True)


def _in_a_new_process(work: Callable[[Sequence[str]], None], settings: Sequence[str]) -> int:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_peak_of, work, settings).result()


def _peak_of(work: Callable[[Sequence[str]], None], settings: Sequence[str]) -> int:
    work(settings)
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _whole_run(settings: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        outcome = execute(plan(*settings, f"output_dir={folder}"), StopRequest(), live=False)
    if outcome.state != "finished":
        raise UserError(outcome.detail)


def _trainer(settings: Sequence[str]) -> None:
    run = plan(*settings)
    examples = [example for task in encoded_tasks(run)[1] for example in task.train]
    UsualStack(run, USUAL, 0).train(Sample("", examples, examples))
