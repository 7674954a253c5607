import pytest

from tests.e2e.conftest import mosquitto, shell, start_mosquitto
from tests.hosting.fleet import served

__all__ = ["mosquitto", "shell", "start_mosquitto"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Shared by a module's tests, which leave `shop` and `office` as they are."""
    with served(tmp_path_factory.mktemp("served")) as fleet:
        fleet.populate()
        fleet.local.train()
        yield fleet
