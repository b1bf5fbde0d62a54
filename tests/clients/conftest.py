import os

import pytest

from tests.clients.bench import Bench


@pytest.fixture
def bench(tmp_path):
    installed = os.environ.get("WARMGATE_TEST_CLIENTS")
    if not installed:
        pytest.skip("opt-in: tests/clients/run installs the real clients and runs these")
    with open("/proc/net/route") as routes:
        assert len(routes.readlines()) <= 1, "the clients must have no network: use tests/clients/run"
    return Bench(installed, tmp_path)
