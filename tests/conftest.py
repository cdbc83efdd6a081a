import os

import pytest
from hypothesis import settings

from tests.support.machine import Machine, TensorFlowMachine, detect_real_gpu

os.environ.setdefault("OMP_NUM_THREADS", "1")  # spinning threads would occupy the other worker's core
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def gpu():
    """Runs jobs and kernels with a real GPU, a stand-in GPU or no GPU. Tests never use a GPU in their own process."""
    machine = Machine(has_real_gpu=detect_real_gpu())
    yield machine
    machine.close()


@pytest.fixture(scope="session")
def tf_gpu(gpu):
    """As `gpu`, but each job starts with TensorFlow and Keras imported, which saves it several seconds."""
    machine = TensorFlowMachine(gpu.has_real_gpu)
    yield machine
    machine.close()


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the tests that are marked exhaustive")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("exhaustive")])
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI must have every dependency, so a skip fails there."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("needs_corpus"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr[2]}"
    return report
