"""The viewer's JavaScript bundle, which `npm run build` writes."""

from functools import cache
from importlib.resources import files


@cache
def read_viewer_bundle() -> str:
    """Return a script that declares `gpumemViewer`, an object with the exports of `viewer/main.js`."""
    return (files("gpumem_magic") / "viewer" / "bundle.min.js").read_text("utf-8")
