"""One spelling for the arguments of past tool calls.

Clients parse a call and write it out again, each in its own way. The engine's cache holds what the model
wrote: keys in the order of the tool's schema, with a space after each colon and comma.
"""

from typing import Any

from msgspec import json

from backends.failure import Failure
from gateway.dialects.reading import load

MAX_BRANCHES = 64  # of a schema, looked at for one value

_encode_sorted = json.Encoder(order="sorted").encode


def spell(arguments: Any, schema: Any) -> tuple[str, bytes]:
    """The arguments for the engine, and by value alone. A string is JSON; if it is not, it stays as it is."""
    if isinstance(arguments, str):
        try:
            arguments = load(arguments.encode()) if arguments.strip() else {}
        except Failure:
            return arguments, arguments.encode()
    ordered = _ordered({} if arguments is None else arguments, [schema], schema)
    return json.format(json.encode(ordered), indent=0).decode(), _encode_sorted(ordered)


def _ordered(value: Any, schemas: list[Any], root: Any) -> Any:
    if isinstance(value, dict):
        options = [
            each for one in _branches(schemas, root) if isinstance(each := one.get("properties"), dict)
        ]
        # Of several branches, the one that the value fits best decides.
        options.sort(key=lambda properties: len(value.keys() - properties.keys()))
        keys = [key for properties in options for key in properties if key in value] + sorted(value)
        return {
            key: _ordered(
                value[key], [each[key] for each in options if key in each] or _others(schemas), root
            )
            for key in dict.fromkeys(keys)
        }
    if isinstance(value, list):
        items = [one["items"] for one in _branches(schemas, root) if "items" in one]
        return [_ordered(item, items, root) for item in value]
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)  # as any JavaScript client would send it back
    return value


def _others(schemas: list[Any]) -> list[Any]:
    return [schema.get("additionalProperties") for schema in schemas if isinstance(schema, dict)]


def _branches(schemas: list[Any], root: Any) -> list[dict[str, Any]]:
    """These schemas, and those that they combine or refer to."""
    found = [schema for schema in schemas[:MAX_BRANCHES] if isinstance(schema, dict)]
    for schema in found:
        if len(found) >= MAX_BRANCHES:
            break
        further = [_resolve(schema["$ref"], root)] if "$ref" in schema else []
        for word in ("allOf", "anyOf", "oneOf"):
            if isinstance(listed := schema.get(word), list):
                further += listed[:MAX_BRANCHES]
        found += [each for each in further if isinstance(each, dict)]
    return found


def _resolve(reference: Any, root: Any) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    for step in reference.split("/")[1:]:
        root = root.get(step) if isinstance(root, dict) else None
    return root
