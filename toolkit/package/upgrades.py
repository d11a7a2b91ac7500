"""From the JSON of formats 1 and 2 to that of format 3. Damage is passed on, for the schema to name."""

from typing import Any

Json = dict[str, Any]

_OF_ONE_SIZE = "canvas", "input", "outputs", "decoded_from", "graphs", "torch", "reference", "engines"


def upgrade_manifest(old: Json) -> Json:
    """Those formats kept the first input size among the manifest's own keys."""
    new = {key: value for key, value in old.items() if key not in _OF_ONE_SIZE}
    new["is_private"] = bool(old.get("proven_batches"))  # or else it is around a bare ONNX file
    first = {key: old[key] for key in _OF_ONE_SIZE if key in old}
    if isinstance(further := old.get("variants", []), list):
        new["variants"] = [first, *further]
    if isinstance(recipe := old.get("recipe"), dict) and recipe.get("size"):
        others = recipe.get("further_sizes", [])
        new["recipe"] = recipe | {"sizes": [recipe["size"], *others] if isinstance(others, list) else others}
    return new


def upgrade_report(old: Json) -> Json:
    """Two flags stood for the protocol. The files of the other commands have none."""
    settings = old.get("settings")
    if "rows" not in old or not isinstance(settings, dict):
        return old
    protocol = "quick" if settings.get("quick") else "default" if settings.get("adaptive") else "thorough"
    return old | {"settings": settings | {"protocol": protocol}}
