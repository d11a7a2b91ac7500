"""Keeping a user's name and folders out of what they will pass on."""

import os
import re
from pathlib import Path, PurePath

# From the root, as far as a space. A lone slash, a URL's and the one in images/s do not start a path.
_ABSOLUTE = re.compile(r"(?<![\w/.~)\]%<>-])(?<!:(?=//))(?:/[^\s/'\",;]+)+")


def without_home(text: str) -> str:
    home = os.path.expanduser("~")  # noqa: PTH111 (Path.home raises where there is none)
    short = re.sub(rf"(?<![\w/]){re.escape(home)}(?![\w-])", "~", text) if len(home) > 1 else text
    return short.encode(errors="replace").decode()


def shareable(text: str) -> str:
    """A message, with only the last part of each absolute path in it."""
    return _ABSOLUTE.sub(lambda path: PurePath(path[0]).name, without_home(text))


def shareable_path(typed: str) -> str:
    """From the working folder if it lies in that, or else only its last part."""
    path, home = Path(os.path.abspath(typed)), Path(os.path.expanduser("~"))  # noqa: PTH100, PTH111
    here = Path.cwd()
    if path == home != here:
        return "~"
    # From above the home folder, the way would name the user.
    is_inside = path.is_relative_to(here) and here not in home.parents
    return str(path.relative_to(here)) if is_inside else path.name
