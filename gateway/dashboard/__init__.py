"""The dashboard: static files that draw /stats."""

from collections.abc import Mapping

ASSETS: Mapping[str, tuple[bytes, str]] = {"/": (b"<!doctype html><title>warmgate</title>", "text/html")}
