"""A deployment profile: a YAML file whose keys are the flags of the same names."""

import difflib
from collections.abc import Iterator
from pathlib import Path

import yaml

from toolkit.deployment.cells import traffic_of_counts
from toolkit.deployment.traffic import Traffic
from toolkit.deployment.traffic_file import read_traffic
from toolkit.errors import BadInput, did_you_mean
from toolkit.package.formats import require_readable
from toolkit.system.files import read_text

KEYS = (
    *("batch", "traffic", "rate", "input", "max-profiles", "size", "precision"),
    *("p99", "cold-start", "max-memory", "min-matched", "max-map-drop", "min-map"),
)


StatedValue = tuple[str, str | Traffic]  # where it stands, for messages, and its value


def shipped() -> dict[str, Path]:
    """The profiles that come with wtk: inside it when installed, beside it in a checkout."""
    root = Path(__file__).parent.parent
    folder = root / "profiles" if (root / "profiles").is_dir() else root.parent / "profiles"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_profile(name: str) -> dict[str, StatedValue]:
    """The profile's entries by key, as text for the flags' own parsers, or as traffic that it spells out."""
    path = _find(name)
    try:
        # Nodes, not values: YAML would keep only the last of two equal keys, and read 010 as 8.
        root = yaml.compose(read_text(path, "--profile", 1), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}," if mark else path
        problem = getattr(error, "problem", None) or (
            "it is nested too deeply" if isinstance(error, RecursionError) else "it is not text"
        )
        raise BadInput(f"{where} is not YAML: {problem}. Write lines such as 'p99: 10ms'.") from error
    if not isinstance(root, yaml.MappingNode):
        raise BadInput(
            f"{path} holds no settings. Write lines such as 'p99: 10ms', with a space after the colon."
        )
    entries: dict[str, StatedValue] = {}
    # First, since a newer format's keys would be taken for misspellings.
    for key_node, node in sorted(root.value, key=lambda pair: not _is_format(pair[0])):
        line = f"{path}, line {key_node.start_mark.line + 1}"
        if _is_format(key_node):
            require_readable(path, "profile", _text(line, node))
            continue
        key = _key(line, _text(line, key_node))
        if key in entries:
            raise BadInput(f"{line}: {key} is given twice. Keep one.")
        where = f"{line}: {key}"
        if key != "traffic":
            entries[key] = where, _text(where, node)
        elif isinstance(node, yaml.MappingNode):
            traffic = traffic_of_counts(path, list(_pairs(path, node)))
            if not traffic.counts:
                raise BadInput(f"{where} has no calls. Write it as {{1: 900, 8: 100}}.")
            entries[key] = where, traffic
        else:
            entries[key] = where, str(path.parent / Path(_text(where, node)).expanduser())
    return entries


def _is_format(key: yaml.Node) -> bool:
    return str(key.value).strip().lower() == "format"


def as_traffic(where: str, value: str | Traffic) -> Traffic:
    return value if isinstance(value, Traffic) else read_traffic(Path(value), where)


def _find(name: str) -> Path:
    path, known = Path(name), shipped()
    if path.exists() and not path.is_dir():
        return path
    if (stem := name.removesuffix(".yaml").lower().replace("_", "-")) in known:
        return known[stem]
    listed = ", ".join(known)
    raise BadInput(
        f"--profile {name} is neither a file nor one of wtk's own: {listed}.{did_you_mean(stem, known)}"
    )


def _key(line: str, text: str) -> str:
    key = text.strip().lower().replace("_", "-").replace(" ", "-")
    if key not in KEYS:
        (nearest,) = difflib.get_close_matches(key, KEYS, n=1, cutoff=0)
        raise BadInput(
            f"{line}: {text!r} is not a key. The nearest is {nearest!r}; the keys are {', '.join(KEYS)}."
        )
    return key


def _text(where: str, node: yaml.Node) -> str:
    parts = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not parts or not all(isinstance(part, yaml.ScalarNode) and part.value for part in parts):
        raise BadInput(f"{where} needs one value or a list of them. Give one, or remove the line.")
    return ",".join(part.value for part in parts)


def _pairs(path: Path, node: yaml.MappingNode) -> Iterator[tuple[int, str, str]]:
    for size, count in node.value:
        line = size.start_mark.line + 1
        yield line, _text(f"{path}, line {line}", size), _text(f"{path}, line {line}", count)
