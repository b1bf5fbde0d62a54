"""The parts of one running gateway, and what a change of settings does to each."""

from typing import Protocol

from backends.fleet import Fleet
from gateway.access.capacity import Capacity
from gateway.access.keys import Keys
from gateway.access.limits import Limits
from gateway.access.origins import Origins
from gateway.catalog import Catalog
from gateway.commands import UsageError
from gateway.conversations import Conversations
from gateway.forwarding.watchdog import Watchdog
from gateway.ledger.ledger import Ledger
from gateway.scheduler import Scheduler
from gateway.settings import Settings
from gateway.shared.drains import Drains
from gateway.shared.limits import SharedLimits
from gateway.shared.link import Link

# Read once, when the gateway starts.
FIXED_SETTINGS = (
    *("host", "port", "redis", "redis_prefix", "policy", "index_blocks", "usage_log", "log_format"),
    *("no_store", "store_seconds", "store_mb"),
)


class Service(Protocol):
    """A part with work of its own in the background."""

    async def run(self) -> None: ...
    async def close(self) -> None: ...


class Gateway:
    def __init__(self, settings: Settings) -> None:
        self.url = ""
        self.leaving = False  # /health fails, so that balancers turn away
        self.aborting = False  # what is still in progress is being cut off
        link = self.link = Link(settings.redis, settings.redis_prefix) if settings.redis else None
        self.scheduler = Scheduler(settings.policy, settings.spill_rpm, settings.index_blocks, link)
        self.fleet = Fleet(self.scheduler)
        self.drains = Drains(link, self.fleet)
        self.capacity = Capacity()
        self.limits = Limits()
        self.shared_limits = SharedLimits(link, self.limits)
        self.watchdog = Watchdog(settings)
        self.conversations = Conversations(
            link, not settings.no_store, settings.store_seconds, settings.store_mb << 20
        )
        try:
            self.ledger = Ledger(link, {}, settings.usage_log, self.fleet.statuses, self.scheduler)
        except OSError as error:
            raise UsageError(f"usage_log: {settings.usage_log}: {error.strerror}") from None
        self.services: list[Service] = [
            *(self.fleet, self.scheduler, self.watchdog, self.drains),
            *(self.shared_limits, self.conversations, self.ledger),
        ]
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self.settings = self.watchdog.settings = settings
        self.keys, self.origins = Keys(settings), Origins(settings)
        self.catalog = Catalog(settings, self.fleet)
        self.capacity.configure(settings)
        self.scheduler.configure(settings.spill_rpm)
        self.fleet.configure(settings.backend, settings, settings.several_tenants)
        self.ledger.configure({name: model.price for name, model in settings.models.items() if model.price})
        keys = [key for _, _, key in settings.caller_keys()]
        self.shared_limits.wanted = any(key.requests_per_minute or key.tokens_per_minute for key in keys)
