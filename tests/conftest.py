import os
from dataclasses import replace

import pytest
import quick_run
from hypothesis import HealthCheck, settings
from tiny_models import write_checkpoint

import baracuda as bc
from baracuda import models

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

DEVICES = os.environ.get("BARACUDA_TEST_DEVICES", "cpu,wgpu,cuda").split(",")


def pytest_runtest_setup(item):
    if quick_run.leaves_out(item):
        pytest.skip("slow to compile on a software adapter: name its file to run it")


def open_or_skip(name):
    if name not in DEVICES:
        pytest.skip(f"{name} is not in BARACUDA_TEST_DEVICES")
    try:
        return bc.device(name)
    except bc.Unsupported as error:
        # CI has no GPU, but must have a software adapter.
        if os.environ.get("CI") and name.startswith("wgpu"):
            raise
        pytest.skip(str(error))


@pytest.fixture(params=DEVICES)
def device(request):
    return open_or_skip(request.param)


@pytest.fixture(params=[name for name in DEVICES if name != "cpu"])
def gpu(request):
    return open_or_skip(request.param)


@pytest.fixture
def cuda():
    return open_or_skip("cuda")


@pytest.fixture
def wgpu():
    return open_or_skip("wgpu")


@pytest.fixture
def floor(wgpu):
    return bc.device("wgpu-floor")


@pytest.fixture
def with_binding_limit(wgpu):
    """Opens a wgpu device of the test's own, whose bindings hold this many bytes."""

    def open_device(binding_bytes):
        device = type(wgpu)(0, floor=True)
        device.limits = replace(device.limits, binding_bytes=binding_bytes)
        return device

    return open_device


@pytest.fixture
def place(device, monkeypatch):
    """Where torch tensors go to be served by `device`, which is made the default for host tensors."""
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("BARACUDA_DEVICE", device.name)
    if device.backend == "cuda" and not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    torch.manual_seed(0)
    return "cuda" if device.backend == "cuda" else "cpu"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def model(folder, device):
    return models.Model.load(folder, device=device)


@pytest.fixture
def host_model(folder):
    return models.Model.load(folder, device="cpu")
