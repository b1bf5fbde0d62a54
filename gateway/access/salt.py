"""The `cache_salt` that keeps tenants' cache entries apart."""

from hashlib import blake2b


def engine_salt(tenant: str, own_salt: str | None) -> str:
    """Of one length for everybody, so no choice of a caller's own salt can spell another tenant's."""
    return blake2b(repr((tenant, own_salt or "")).encode(), digest_size=20).hexdigest()
