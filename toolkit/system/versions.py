"""Which releases of the libraries are installed, without importing them."""

import re
from importlib import metadata

from toolkit import __version__


def installed(*distributions: str) -> dict[str, str]:
    found = {"wtk": __version__}
    for name in distributions:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return found


def matching(pattern: str) -> dict[str, str]:
    """Every distribution whose name fits, in the form that pip prints."""
    found: dict[str, str] = {}
    for distribution in metadata.distributions():
        name = re.sub(r"[-_.]+", "-", distribution.name or "").lower()
        if re.fullmatch(pattern, name):
            found.setdefault(name, distribution.version)  # the first on the path is the one imported
    return dict(sorted(found.items()))
