"""Where a package's model came from.

A package gets copied to other people, so its manifest names the model's files without their folders. Those
are kept in the user's own state folder, under a random key that the manifest holds.
"""

import logging
import os
import uuid
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from toolkit.package.manifest import Manifest, Recipe
from toolkit.system.files import write_atomic
from toolkit.system.record import Record

log = logging.getLogger(__name__)


class _Origin(Record):
    model: str
    weights: str | None


def _path(key: str) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path("~/.local/state").expanduser()
    return Path(state, "wtk", "origins", f"{key}.json")


def without_folders(recipe: Recipe) -> Recipe:
    paths = {"model": recipe.model, "weights": recipe.weights}
    names = {key: Path(path).name for key, path in paths.items() if path and Path(path).is_absolute()}
    return recipe.model_copy(update=names)


def keep_origin(manifest: Manifest) -> Manifest:
    """The manifest as it may be saved. `located` gives back what this takes out of it."""
    recipe, key = manifest.recipe, uuid.uuid4().hex
    if without_folders(recipe) == recipe:
        return manifest
    try:
        write_atomic(
            _path(key), _Origin(model=recipe.model, weights=recipe.weights).model_dump_json().encode()
        )
    except (OSError, RuntimeError) as error:
        log.warning(
            "wtk cannot note where the model is (%s), so give wtk compare the model and not the package. "
            "XDG_STATE_HOME can name a folder for that note.",
            error,
        )
    return manifest.model_copy(update={"recipe": without_folders(recipe), "origin": key})


def located(manifest: Manifest) -> Recipe:
    """The recipe, with its files' folders if this user exported it on this machine."""
    if manifest.origin:
        with suppress(OSError, RuntimeError, ValidationError):
            origin = _Origin.model_validate_json(_path(manifest.origin).read_bytes())
            return manifest.recipe.model_copy(update=dict(origin))
    return manifest.recipe
