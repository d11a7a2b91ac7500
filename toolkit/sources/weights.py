"""`--weights`: find the model's tensors wherever training left them, and load them strictly."""

import copy
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import torch

from toolkit.errors import BadInput
from toolkit.sources.checkpoint import read_checkpoint

log = logging.getLogger(__name__)

StateDict = Mapping[str, torch.Tensor]

# Counters that play no part in inference, and that frozen and live batch norms disagree about.
_COUNTERS = ("num_batches_tracked", "n_averaged")
_EMA = re.compile(r"(?<![a-z])ema(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class _Candidate:
    place: str  # the keys and the prefix that lead to it
    state: StateDict  # under the model's own names

    @property
    def is_ema(self) -> bool:
        return bool(_EMA.search(self.place))


def load_weights(module: torch.nn.Module, path: Path, trust_pickle: bool) -> None:
    wanted = _essential(module.state_dict())
    content = read_checkpoint(path, trust_pickle)
    if isinstance(content, Mapping) and {"state_dict", "ema_state_dict", "meta"} <= content.keys():
        content = {"ema": content["state_dict"]}  # MMEngine swaps the two as it saves
    found = [c for place, state in _state_dicts(content) for c in _alignments(place, state, wanted)]
    if not found:
        raise BadInput(f"{path} holds no named tensors. Save model.state_dict(), alone or in a dict.")
    fitting = [candidate for candidate in found if not _faults(candidate.state, wanted)]
    if not fitting:
        nearest = max(found, key=lambda c: (len(c.state.keys() & wanted.keys()), c.is_ema))
        if not (migrated := _migrated(module, nearest)):
            remedy = (
                "Build the model with the arguments that it was trained with, such as the number of classes."
            )
            if (path.parent / "config.json").exists():
                remedy += f" If save_pretrained wrote it, give {path.parent} as the model instead."
            raise BadInput(
                f"{path} does not fit the model. {' '.join(_faults(nearest.state, wanted))} {remedy}"
            )
        fitting = [migrated]
    chosen = _choose(fitting, path)
    if chosen.is_ema:
        log.info("Using the EMA weights in %s, under %r.", path.name, chosen.place)
    elif isinstance(content, Mapping) and any(
        _EMA.search(str(k)) and v is not None for k, v in content.items()
    ):
        log.warning(
            "%s has EMA entries that are not a whole model, so its other weights are used.", path.name
        )
    with torch.no_grad():
        for name, tensor in chosen.state.items():
            wanted[name].copy_(tensor)


def _migrated(module: torch.nn.Module, candidate: _Candidate) -> _Candidate | None:
    """Some modules, such as torchvision's heads, rename an older release's keys as they load."""
    try:
        twin = copy.deepcopy(module)
        result = twin.load_state_dict(dict(candidate.state), strict=False)
    except (RuntimeError, TypeError):
        return None
    if any(not name.endswith(_COUNTERS) for name in (*result.missing_keys, *result.unexpected_keys)):
        return None
    return _Candidate(candidate.place, _essential(twin.state_dict()))


def _essential(state: Mapping[str, object]) -> dict[str, torch.Tensor]:
    # torch.compile can wrap any submodule, so its marker may be anywhere in a name.
    return {
        name.replace("_orig_mod.", ""): value
        for name, value in state.items()
        if isinstance(name, str) and isinstance(value, torch.Tensor) and not name.endswith(_COUNTERS)
    }


def _state_dicts(content: object, place: str = "", depth: int = 0) -> Iterator[tuple[str, StateDict]]:
    if isinstance(content, torch.nn.Module):
        content = content.state_dict()
    if not isinstance(content, Mapping) or depth > 3:
        return
    if state := _essential(content):
        yield place, state
    for key, value in content.items():
        if isinstance(key, str):
            yield from _state_dicts(value, f"{place}{key}/", depth + 1)


def _alignments(place: str, state: StateDict, wanted: StateDict) -> Iterator[_Candidate]:
    """The state under each prefix that a wrapper may have added, or that the model has and it lacks."""
    levels = zip(*(name.split(".")[:-1] for name in wanted), strict=False)
    shared = [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]
    yield _Candidate(place, state)
    for depth in range(len(shared) + 1):
        own = "".join(f"{part}." for part in shared[:depth])
        names = {name.removeprefix(own) for name in wanted}
        prefixes = Counter(
            name[:start]
            for name in state
            for start in (0, *(match.end() for match in re.finditer(r"\.", name)))
            if name[start:] in names
        )
        for prefix, count in prefixes.items():
            if (prefix or own) and count == max(prefixes.values()):
                inside = {
                    own + name[len(prefix) :]: t for name, t in state.items() if name.startswith(prefix)
                }
                yield _Candidate(place + prefix, inside)


def _faults(state: StateDict, wanted: StateDict) -> list[str]:
    # safetensors keeps only one name of a tensor that has several.
    filled = {wanted[name].data_ptr() for name in state if name in wanted}
    groups = {
        "Missing": [
            name for name, tensor in wanted.items() if name not in state and tensor.data_ptr() not in filled
        ],
        "Wrong shape": [
            f"{name} is {list(state[name].shape)}, not {list(tensor.shape)}"
            for name, tensor in wanted.items()
            if name in state and state[name].shape != tensor.shape
        ],
        "Not in the model": [name for name in state if name not in wanted],
    }
    return [f"{title}: {_some(names)}." for title, names in groups.items() if names]


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return "; ".join(listed[:4]) + (f"; and {len(listed) - 4} more" if len(listed) > 4 else "")


def _choose(fitting: list[_Candidate], path: Path) -> _Candidate:
    first, *others = [candidate for candidate in fitting if candidate.is_ema] or fitting
    for other in others:
        if any(
            not torch.equal(tensor, other.state.get(name, tensor)) for name, tensor in first.state.items()
        ):
            raise BadInput(
                f"{path} holds different weights for this model under {first.place!r} and {other.place!r}. "
                "Save the ones that you mean to a file of their own."
            )
    return first
