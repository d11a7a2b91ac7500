"""A device as users name it: auto, cpu, cuda, or cuda:1 for one of several GPUs."""

import re

from toolkit.errors import BadInput, did_you_mean
from toolkit.package.literals import DECODERS, DEVICES


def split_device(name: str, value: object) -> tuple[str, int | None]:
    """One of `DEVICES`, and the GPU's index if it has one. It takes a `torch.device` too."""
    if numbered := re.fullmatch(r"cuda:([0-9]{1,4})", str(value)):
        return "cuda", int(numbered[1])
    if str(value) not in DEVICES:
        listed = f"{', '.join(DEVICES)}, or cuda:N for one of several GPUs"
        raise BadInput(f"{name} is {value!r}.{did_you_mean(value, DEVICES)} Use {listed}.")
    return str(value), None


def check_decode(decode: str) -> None:
    if decode not in DECODERS:
        raise BadInput(f"decode is {decode!r}.{did_you_mean(decode, DECODERS)} Use auto, gpu or cpu.")
