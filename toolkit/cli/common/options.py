"""Options that several commands share, and their parsing."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

from typer import Option

from toolkit.errors import BadInput, Unavailable, did_you_mean
from toolkit.package.devices import split_device
from toolkit.package.literals import BACKENDS, BOX_FORMATS, BOXES_OF, HEADS, RESIZES
from toolkit.package.sizes import parse_sizes

if TYPE_CHECKING:
    from toolkit.package.manifest import Recipe

Word = TypeVar("Word", bound=str)

Size = Annotated[
    str | None,
    Option(
        metavar="N|HxW,...|auto",
        help="Input sizes; auto suits them to --images. Default: the model's own, else 640.",
    ),
]
Weights = Annotated[Path | None, Option(metavar="FILE", help="A checkpoint to load into the model.")]
HeadName = Annotated[str | None, Option(metavar="NAME", help=f"How to read the outputs: {', '.join(HEADS)}.")]
Resize = Annotated[
    str | None, Option(metavar="|".join(RESIZES), help="How images are fitted to the input size.")
]
Iou = Annotated[
    float | None,
    Option(
        "--iou",  # or Typer 0.27 spells it as the metavar
        metavar="IOU",
        help="NMS drops a box that overlaps a better one by more. Default: the model's own, else 0.45.",
    ),
]
Agnostic = Annotated[bool, Option("--agnostic", help="NMS suppresses across classes.")]
NmsInside = Annotated[
    bool,
    Option(
        "--nms", help="Keep NMS in the graph, for programs that run the bare file. It takes 1,024 candidates."
    ),
]
ModelOutput = Annotated[
    list[str] | None, Option("--model-output", metavar="NAME", help="Read only this output. May be repeated.")
]
BoxFormatName = Annotated[
    str | None,
    Option(metavar="NAME", help=f"What a box's numbers are: {', '.join(BOX_FORMATS)}. An n means 0..1."),
]
Bgr = Annotated[
    bool | None, Option("--bgr/--rgb", help="The order of colours that the model takes. Default: its own.")
]
PixelRange = Annotated[str | None, Option(metavar="1|255", help="The model takes pixels from 0 to this.")]
BoxesOfName = Annotated[
    str | None,
    Option(
        metavar="|".join(BOXES_OF), help="What a padded DETR's boxes are shares of. Default: as measured."
    ),
]
Names = Annotated[
    Path | None, Option(metavar="FILE", help="Class names: one on each line, a data.yaml or COCO JSON.")
]
Mean = Annotated[
    str | None, Option(metavar="R,G,B", help="Subtracted from pixels in 0..1, or in --pixel-range.")
]
Std = Annotated[str | None, Option(metavar="R,G,B", help="Pixels are then divided by this.")]
TrustPickle = Annotated[bool, Option("--trust-pickle", help="Let a checkpoint run code as it is unpickled.")]
Images = Annotated[
    Path | None, Option(metavar="DIR", help="Images to check on. Default: five bundled photographs.")
]
Backends = Annotated[str | None, Option(metavar="LIST", help=f"Any of {','.join(BACKENDS)}. Default: all.")]
Batch = Annotated[
    str | None,
    Option(metavar="SIZES", help="Batch sizes: 8, 1-8, 1,2,4,8 or a mix. Default: as built, else 1-8."),
]
Device = Annotated[str, Option(metavar="auto|cuda|cuda:N|cpu", help="Where to run.")]
Timeout = Annotated[float, Option(metavar="SECONDS", help="A worker fails after this long with no progress.")]
Prices = Annotated[
    list[str] | None,
    Option("--price", metavar="[TYPE=]DOLLARS", help="What one such GPU costs an hour. May be repeated."),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Show tracebacks and the libraries' own output.")]


def choice(flag: str, text: str, allowed: Sequence[Word]) -> Word:
    for word in allowed:
        if word == text.strip().lower():
            return word
    listed = f"{', '.join(allowed[:-1])} or {allowed[-1]}"
    raise BadInput(f"{flag} {text!r} is not known.{did_you_mean(text, allowed)} Use {listed}.")


def device(text: str) -> str:
    """auto, cuda or cpu. A GPU that is named becomes the only one that this process and its workers see."""
    kind, index = split_device("--device", text.strip().lower())
    if index is not None:
        from toolkit.runtime.gpu.cuda import probe

        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        chosen = [str(index)] if listed is None else listed.split(",")[index : index + 1]
        os.environ["CUDA_VISIBLE_DEVICES"] = "".join(chosen)
        if why := probe()[1]:
            among = "" if listed is None else f" among CUDA_VISIBLE_DEVICES={listed}"
            raise Unavailable(
                f"--device {text} cannot be used: at that index{among}, {why}. "
                "nvidia-smi -L lists the GPUs, which are counted from 0."
            )
    return kind


def optional(flag: str, text: str | None, allowed: Sequence[Word]) -> Word | None:
    return None if text is None else choice(flag, text, allowed)


def choices(flag: str, text: str | None, allowed: Sequence[Word]) -> tuple[Word, ...]:
    """A comma-separated list, in the order of `allowed`."""
    given = [] if text is None else [choice(flag, part, allowed) for part in text.split(",")]
    return tuple(word for word in allowed if word in given)


def fraction(flag: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise BadInput(f"{flag} {value:g} is out of range. Use a number from 0 to 1.")
    return value


def prices(given: list[str] | None) -> dict[str, float]:
    found = {}
    for text in (part for each in given or () for part in re.split(r",(?=[^,]*=)", each)):
        match = re.fullmatch(r"\s*(?:(\S.*?)\s*=)?\s*\$?([0-9]{1,6}(?:\.[0-9]*)?|\.[0-9]+)\s*", text)
        if not match or not float(match[2]) or (match[1] or "") in found:
            raise BadInput(
                f"--price {text!r} is not one type's dollars an hour, above 0. Write it as L4=0.80."
            )
        found[match[1] or ""] = float(match[2])
    return found


def patience(seconds: float) -> float:
    if not 0 < seconds <= 1e6:
        raise BadInput(f"--timeout {seconds:g} is out of range. Use up to a million seconds.")
    return seconds


def is_auto(size: str | None) -> bool:
    return size is not None and size.strip().lower() == "auto"


def require_images(images: object) -> None:
    if not images:
        raise BadInput("--size auto chooses from the shapes of your images. Give --images, or a size.")


def _rgb(flag: str, text: str | None) -> tuple[float, ...] | None:
    if text is None:
        return None
    try:
        values = [float(part) for part in text.split(",")]
    except ValueError:
        values = []
    if (
        len(values) not in (1, 3)
        or not all(map(math.isfinite, values))
        or (flag == "--std" and min(values) <= 0)
    ):
        example = "0.229,0.224,0.225, all above 0" if flag == "--std" else "0.485,0.456,0.406"
        raise BadInput(f"{flag} {text!r} is not one or three numbers. Write it as {example}.")
    return tuple(values * 3)[:3]


def make_recipe(
    model: str,
    size: str | None,
    weights: Path | None,
    head: str | None,
    resize: str | None,
    iou: float | None,
    mean: str | None,
    std: str | None,
    trust_pickle: bool,
    model_output: list[str] | None,
    box_format: str | None,
    agnostic: bool,
    nms: bool,
    bgr: bool | None,
    pixel_range: str | None,
    boxes_of: str | None,
    names: Path | None,
) -> "Recipe":
    from toolkit.package.manifest import Recipe
    from toolkit.sources.spec import absolute

    chosen = optional("--head", head, HEADS)
    sizes = () if size is None or is_auto(size) else parse_sizes(size)
    classes = _class_names(names) if names else {}
    return Recipe(
        weights=str(weights.resolve()) if weights else None,
        head=None if chosen == "auto" else chosen,
        resize=optional("--resize", resize, RESIZES),
        iou=None if iou is None else fraction("--iou", iou),
        agnostic=agnostic,
        nms=nms,
        mean=_rgb("--mean", mean),
        std=_rgb("--std", std),
        trust_pickle=trust_pickle,
        box_format=optional("--box-format", box_format, BOX_FORMATS),
        model_output=tuple(name.strip() for each in model_output or () for name in each.split(",")) or None,
        bgr=bgr,
        pixel_range={None: None, "1": 1, "255": 255}[optional("--pixel-range", pixel_range, ("1", "255"))],
        boxes_of=optional("--boxes-of", boxes_of, BOXES_OF),
        names=tuple(classes[number] for number in sorted(classes)),
        are_names_renumbered=not _counts_from_zero(classes),
        model=absolute(model),
    ).at_sizes(sizes)


def _class_names(path: Path) -> Mapping[int, str]:
    from toolkit.accuracy.coco import read_coco
    from toolkit.accuracy.data_yaml import is_data_yaml, read_data_yaml, read_names

    if not path.exists():
        raise BadInput(f"--names {path} does not exist. Name a file with one class on each line.")
    names: Mapping[int, str]
    if is_coco := path.suffix.lower() == ".json":
        names = read_coco(path, [], check_boxes=False).names
    else:
        names = read_data_yaml(path).names if is_data_yaml(path) else read_names(path)
    if not names or not (is_coco or _counts_from_zero(names)):
        raise BadInput(f"--names {path} is no list of classes. Write one on each line, from label 0 on.")
    return names


def _counts_from_zero(names: Mapping[int, str]) -> bool:
    return set(names) == set(range(len(names)))
