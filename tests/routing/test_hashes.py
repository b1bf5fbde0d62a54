"""Gateways of different versions must agree on these, or an upgrade moves traffic off warm caches."""

from collections import Counter

from routing.fingerprint import Part, fingerprint, piece, size_of
from routing.rendezvous import Rendezvous

PIECES = [piece(Part.SYSTEM, b"Be brief. " * 60), piece(Part.MESSAGE, b"Why? " * 120)]
NAMES = ["a:8000", "b:8000", "c:8000", "d:8000"]


def test_golden_path_and_keys():
    assert (
        fingerprint(PIECES, "m").path.hex()
        == "f8ebbb0959470002eaa23dfe51c45800b8b868cd7e470002e55997010dae5800"
    )
    assert fingerprint(PIECES, "m").key == 0x9E63A562F49AEA29
    assert fingerprint(PIECES, "m", "tenant", "salt", "cache key").key == 0xCFAE8563E96B21FF


def test_golden_orders():
    even = Rendezvous(dict.fromkeys(NAMES, 1.0))
    weighted = Rendezvous(dict(zip(NAMES, (1, 2, 3, 4), strict=True)))
    assert ["".join(name[0] for name in even.order(key)) for key in range(4)] == [
        "cabd",
        "adbc",
        "dcba",
        "abcd",
    ]
    assert "".join(weighted.home(key)[0] for key in range(16)) == "cddbcddbbdcbcdcc"


def test_a_cache_key_changes_the_key_but_not_the_path():
    plain, keyed = fingerprint(PIECES, "m"), fingerprint(PIECES, "m", cache_key="k")
    assert plain.path == keyed.path and plain.key != keyed.key
    assert size_of(plain.path) == plain.size == 1200


def test_models_tenants_and_salts_share_no_prefix():
    seeds = [("m", "", ""), ("n", "", ""), ("m", "t", ""), ("m", "", "t")]
    assert len({fingerprint(PIECES, *seed).path[:8] for seed in seeds}) == 4


def test_a_backend_that_leaves_moves_only_its_own_keys():
    before, after = Rendezvous(dict.fromkeys(NAMES, 1.0)), Rendezvous(dict.fromkeys(NAMES[:0:-1], 1.0))
    assert all(before.home(key) in (NAMES[0], after.home(key)) for key in range(500))


def test_homes_follow_weights():
    homes = Counter(map(Rendezvous({"canary": 0.1, "a": 1, "b": 1}).home, range(4200)))
    assert 150 < homes["canary"] < 250
