"""The dashboard: static files that draw /stats."""

from collections.abc import Mapping
from importlib.resources import files

TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}

# Each path's body and content type.
ASSETS: Mapping[str, tuple[bytes, str]] = {
    "/" if file.name == "index.html" else f"/dashboard/{file.name}": (
        file.read_bytes(),
        f"{TYPES[suffix]}; charset=utf-8",
    )
    for file in (files(__name__) / "static").iterdir()
    if (suffix := file.name.rpartition(".")[2]) in TYPES
}
