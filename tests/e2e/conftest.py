from contextlib import closing

import pytest

from tests.e2e.processes import Shell


@pytest.fixture
def shell(tmp_path):
    with closing(Shell(tmp_path)) as opened:
        yield opened
