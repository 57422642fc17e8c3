"""torch is imported inside the fixtures, or xdist's first process would import it before it starts the others."""

import gc
import os
import sys
from contextlib import nullcontext

import pytest
from hypothesis import settings
from shortcuts import shortcuts

from cl_sweep.data.streams import Sources
from cl_sweep.errors import UserError

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
gc.set_threshold(100_000)  # imports and configs make many objects, and little garbage


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    root = tmp_path_factory.mktemp("environment")
    os.environ.update(
        CL_SWEEP_CACHE=str(root / "cache"),
        HF_DATASETS_CACHE=str(root / "datasets"),
        HF_DATASETS_OFFLINE="1",
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
        WANDB_X_DISABLE_STATS="true",
        WANDB_CACHE_DIR=str(root / "wandb"),
        WANDB_DATA_DIR=str(root / "wandb"),
        WANDB_CONFIG_DIR=str(root / "wandb"),
    )


@pytest.fixture(scope="session", autouse=True)
def repeat_no_slow_step(tmp_path_factory):
    own = tmp_path_factory.getbasetemp()
    with shortcuts((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "composed"):
        yield


@pytest.fixture(scope="session", autouse=True)
def wait_for_no_disk():
    """No test cuts the power."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(autouse=True)
def collect_only_new_garbage():
    """Or the collection after each run would walk through all of transformers, and every config composed so far."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def forget_plugins():
    """Tests write plug-ins of the same name into different folders."""
    path = list(sys.path)
    yield
    sys.path[:] = path
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]


@pytest.fixture
def study(tmp_path):
    from helpers import Study

    return Study(tmp_path / "outputs")


@pytest.fixture
def gpu():
    """The machine's own, or else a simulated one. Its tests have the mark `gpu`, for `make gpu-check`."""
    import torch

    from benchmarks.simulated import simulated_gpu

    with nullcontext() if torch.cuda.is_available() else simulated_gpu():
        yield "cuda"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "cuda" else "cpu"


@pytest.fixture(scope="session")
def real_data():
    from helpers import settings_of

    run = settings_of("stream=standard_cl")
    try:
        Sources().load(run, Sources().checksums(run))
    except UserError as error:
        if os.environ.get("CL_SWEEP_DATA_MIRROR") and os.environ.get("CI"):
            raise
        pytest.skip(f"the benchmark files need a network or CL_SWEEP_DATA_MIRROR: {str(error).splitlines()[0]}")
