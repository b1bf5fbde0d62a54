import pytest
from hypothesis import HealthCheck, settings

from tests.support.processes import RedisServer
from tests.support.rig import Rig

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture
def redis_server():
    with RedisServer() as server:
        yield server


@pytest.fixture
async def rig(request):
    if "redis_server" in request.fixturenames:
        request.getfixturevalue("redis_server")  # so that it outlasts the gateways, which flush to it
    async with Rig() as rig:
        yield rig
