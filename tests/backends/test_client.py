import asyncio
from contextlib import closing

from backends.client import Endpoint
from backends.connections import Connections
from backends.settings import BackendSettings


async def test_a_request_sent_in_the_instant_that_another_ends_is_not_lost(rig):
    backend = await rig.backend()
    endpoint = Endpoint(rig.enter_context(closing(Connections())), BackendSettings(backend.url))
    async with asyncio.timeout(15):
        for _ in range(3):
            transfer = endpoint.send("/v1/chat/completions", b'{"model": "m"}', len)
            while not transfer.done.done():  # unlike awaiting it, this wakes ahead of its callbacks
                await asyncio.sleep(0)
            assert transfer.status == 200
            transfer.close()
    assert len({each.port for each in backend.received}) == 1
