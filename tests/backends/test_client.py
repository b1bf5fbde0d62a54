import asyncio

from backends.client import Endpoint, open_pool
from backends.settings import BackendSettings


async def test_a_request_sent_in_the_instant_that_another_ends_is_not_lost(rig):
    backend = await rig.backend()
    async with open_pool() as pool, asyncio.timeout(15):
        endpoint = Endpoint(pool, BackendSettings(backend.url))
        for _ in range(3):
            transfer = endpoint.send("/v1/chat/completions", b'{"model": "m"}', len)
            while not transfer.done.done():  # unlike awaiting it, this wakes ahead of its callbacks
                await asyncio.sleep(0)
            assert transfer.status == 200
            transfer.close()
    assert len({each.port for each in backend.received}) == 1
