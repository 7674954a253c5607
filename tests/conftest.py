"""One small trained fleet, built once per test run; tests get copies of it."""

import os

os.environ["TZ"] = "UTC"  # times without a zone are read in the machine's
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Or each of the hundreds of commands that the tests start would compile Rescind again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import dataclasses
import fcntl
import shutil
import time

import pytest
from hypothesis import settings

from benchmarks.simulator import Simulator
from tests.support import DATASET, OWN_ROWS, RECIPE, SPLIT

time.tzset()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "long: slow, so left to `make test-long`")


@pytest.fixture(scope="session")
def templates(tmp_path_factory):
    """Holds `joined` (four devices with rows, untrained) and `trained`. Never change them."""
    root = tmp_path_factory.getbasetemp()
    shared = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "templates"
    shared = type(shared)(os.environ.get("RESCIND_TEST_TEMPLATES", shared))
    shared.mkdir(exist_ok=True)
    with open(shared / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (shared / "ready").exists():
            _build(shared)
    return shared


def _build(shared):
    own_rows = dataclasses.replace(DATASET, flows=OWN_ROWS)
    fleet = Simulator.create(shared / "joined", own_rows, seed=1, recipe=RECIPE)
    for number, rows in enumerate(SPLIT.devices):
        fleet.join(f"d{number}", rows)
    fleet.settle()
    fleet.close()
    fleet = Simulator.copy_of(shared / "joined", shared / "trained", seed=1)
    assert fleet.train(rounds=16).state == "published"
    fleet.close()
    (shared / "ready").touch()


@pytest.fixture
def simulate(templates, tmp_path):
    """simulate("trained", faults=..., methods=...) opens a fresh copy of a template."""
    opened = []

    def open_copy(template="trained", seed=1, **options):
        folder = tmp_path / f"copy-{len(opened)}"
        opened.append(Simulator.copy_of(templates / template, folder, seed, **options))
        return opened[-1]

    yield open_copy
    for fleet in opened:
        fleet.close()
        shutil.rmtree(fleet.folder, ignore_errors=True)


@pytest.fixture
def fleet(simulate):
    return simulate("trained")
