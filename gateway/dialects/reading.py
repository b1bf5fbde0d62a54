"""A caller's JSON, read within limits. Whatever is wrong with it becomes a Failure that names the field."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Sized
from decimal import Decimal
from itertools import compress
from operator import attrgetter
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import DecodeError, Meta, Raw

from backends.failure import Failure, Kind
from backends.wire.surrogates import decode_mending

T = TypeVar("T")
Json = bytes | Raw  # one JSON value, not decoded

MAX_DEPTH = 128
MAX_MESSAGES = 100_000
MAX_TOOLS = 4096
MAX_VALUES = 2_500_000  # decoded, each takes some 70 bytes

Name = Annotated[str, Meta(min_length=1, max_length=1024)]
Key = Annotated[str, Meta(max_length=1024)]
Count = Annotated[int, Meta(ge=0, lt=2**31)]
Tokens = Count | Annotated[float, Meta(ge=0, lt=2**31, multiple_of=1)]  # some languages write 200.0

_WINDOW = 2**16
_PATH = re.compile(r"(.*) - at (?:`key` in )?`\$(.*)`", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(\w+)`")


def invalid(param: str, problem: str) -> Failure:
    return Failure(Kind.INVALID_REQUEST, f"{param}: {problem}" if param else problem, param=param or None)


def within(where: str, failure: Failure) -> Failure:
    """The failure of a part that was read without knowing its place."""
    if not failure.param:
        return invalid(where, failure.message)
    joint = "" if failure.param.startswith("[") else "."
    return invalid(where + joint + failure.param, failure.message.removeprefix(f"{failure.param}: "))


def check_size(body: bytes) -> None:
    """Refuse a body whose values would take many times its size in memory, before any is made."""
    if len(body) <= 2 * MAX_VALUES:
        return
    # Finding is far quicker than counting, and an image has none of these.
    windows = [(mark, at, at + _WINDOW) for at in range(0, len(body), _WINDOW) for mark in b",[{"]
    if sum([body.count(*window) for window in windows if body.find(*window) >= 0]) > MAX_VALUES:
        raise Failure(Kind.TOO_LARGE, f"The body has more than {MAX_VALUES:,} commas and opening brackets.")


def read_body(decode: Callable[[bytes], T], body: bytes) -> T:
    try:
        return decode_mending(decode, body.removeprefix(BOM_UTF8))
    except (DecodeError, RecursionError) as error:
        raise _explain(error, "") from None


def load(raw: Json, where: str = "") -> Any:
    """Plain objects that encode again to the same value. This is where a slice's UTF-8 is checked."""
    try:
        value = _decode(raw)
    except (DecodeError, RecursionError) as error:
        raise _explain(error, where) from None
    if len(raw) > 2 * MAX_DEPTH and _too_deep(value):
        raise _explain(RecursionError(), where)
    return value


def convert(value: Any, shape: type[T], where: str = "") -> T:
    try:
        return msgspec.convert(value, shape)
    except DecodeError as error:
        raise _explain(error, where) from None


def read(raw: Json, shape: type[T], where: str = "") -> T:
    return convert(load(raw, where), shape, where)


def check_count(messages: Sized, param: str) -> None:
    if not 0 < len(messages) <= MAX_MESSAGES:
        raise invalid(param, f"expected 1 to {MAX_MESSAGES:,} items")


def refuse(param: str, what: str) -> Failure:
    failure = invalid(param, f"{what} is not supported by this gateway")
    failure.code = "unsupported_parameter"
    return failure


def refusing(*names: str) -> Callable[[object], None]:
    """A check that a request sets none of these fields, which only a vendor's own servers can honour."""
    values = attrgetter(*names)

    def check(request: object) -> None:
        if any(values(request)):
            raise refuse(next(compress(names, values(request))), "this service of the vendor's")

    return check


def _exact(number: str) -> float | Raw:
    """A number stays as it was written if a float would change it."""
    value = float(number)
    if repr(value) == number or (len(number) < 18 and Decimal(repr(value)) == Decimal(number)):
        return value
    return Raw(number)


_decode = msgspec.json.Decoder(float_hook=_exact).decode


def _too_deep(value: Any) -> bool:
    level = [value] if type(value) in (dict, list) else []
    for _ in range(MAX_DEPTH):
        level = [
            inner
            for outer in level
            for inner in (outer.values() if type(outer) is dict else outer)
            if type(inner) is dict or type(inner) is list
        ]
        if not level:
            return False
    return True


def _explain(error: Exception, where: str) -> Failure:
    if isinstance(error, RecursionError):
        return invalid(where, f"JSON is nested more than {MAX_DEPTH} deep")
    if not isinstance(error, msgspec.ValidationError):
        return invalid(where, f"not valid JSON ({error})")
    problem, param = str(error), where
    if placed := _PATH.fullmatch(problem):
        problem, param = placed[1], where + placed[2].removesuffix("[...]")
    if missing := _MISSING.fullmatch(problem):
        problem, param = "field required", f"{param}.{missing[1]}"
    problem = re.sub("^Invalid (enum )?value", "unsupported value", problem[:200]).replace("`", "")
    return invalid(param.removeprefix("."), problem[0].lower() + problem[1:])
