"""What an engine takes and gives, and whether that suits a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from toolkit.errors import BadInput
from toolkit.package.literals import Device, Precision, Size
from toolkit.package.manifest import Manifest, TensorSpec
from toolkit.package.sizes import format_sizes
from toolkit.records.formatting import counted
from toolkit.records.schema import RowKey

Dims = tuple[int, ...]  # with the batch axis. A dynamic side is -1.


@dataclass(frozen=True)
class Port:
    name: str
    dtype: str
    shape: Dims
    profiles: tuple[tuple[Dims, Dims, Dims], ...] = ()  # of an input: the least, the optimum and the most

    def __str__(self) -> str:
        return f"{self.name} {self.dtype} {list(self.shape)}"

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 4 and bool({self.shape[1], self.shape[3]} & {1, 3})

    @property
    def is_mask(self) -> bool:
        return len(self.shape) == 3 and "mask" in self.name.lower()

    @property
    def is_sizes(self) -> bool:
        return self.name == "orig_target_sizes"

    @property
    def has_channels_last(self) -> bool:
        return self.shape[1] not in (1, 3)

    @property
    def channels(self) -> int:
        return self.shape[3 if self.has_channels_last else 1]

    def size_in(self, shape: Dims) -> Size:
        return (shape[1], shape[2]) if self.has_channels_last else (shape[2], shape[3])

    def may_be(self, tensor: TensorSpec) -> bool:
        sides = zip(self.shape[1:], tensor.shape, strict=True)
        return len(self.shape) == len(tensor.shape) + 1 and all(own in (-1, side) for own, side in sides)


@dataclass(frozen=True)
class GivenEngine:
    """Where there is no GPU to load it on, it has no ports."""

    path: Path
    name: str
    sha256: str
    precision: Precision  # whose floor of agreement it is held to
    labels: tuple[str, ...] = ()  # from Ultralytics' header
    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()

    def key(self, device: Device) -> RowKey:
        return RowKey(backend="trt", precision=self.precision, mode="given", device=device, engine=self.name)

    @property
    def image(self) -> Port:
        return next(each for each in self.inputs if each.is_image)

    @property
    def fixed_size(self) -> Size | None:
        if not self.inputs:
            return None
        size = self.image.size_in(self.image.shape)
        return size if min(size) > 0 else None

    def batches(self, size: Size) -> dict[int, range]:
        """Those that each profile takes at this input size."""
        image = self.image
        return {
            index: range(least[0], most[0] + 1)
            for index, (least, _, most) in enumerate(image.profiles)
            if all(
                a <= b <= c for a, b, c in zip(image.size_in(least), size, image.size_in(most), strict=True)
            )
        }


def refuse_unfed_inputs(engine: GivenEngine) -> None:
    known = [each for each in engine.inputs if each.is_image or each.is_mask or each.is_sizes]
    if len(known) < len(engine.inputs) or sum(each.is_image for each in known) != 1:
        raise BadInput(
            f"{engine.path} takes {', '.join(map(str, engine.inputs))}. wtk can feed one batch of images, a "
            "pixel mask and orig_target_sizes. Build the engine with only those inputs."
        )


def refuse_other_model(engine: GivenEngine, manifest: Manifest) -> None:
    """What can be told before it has run."""
    if engine.labels and len(engine.labels) != len(manifest.labels or engine.labels):
        raise BadInput(
            f"{engine.path} names {counted(len(engine.labels), 'class', 'es')}, and the model has "
            f"{len(manifest.labels)}. Give the model that the engine was built from."
        )
    if not manifest.sizes:
        raise BadInput("--engine needs a model that takes images. Give the model, not a package around it.")
    for size in manifest.sizes if engine.inputs else ():
        if not engine.batches(size):
            own = format_sizes([engine.image.size_in(engine.image.profiles[0][1])])
            raise BadInput(
                f"{engine.path} does not take the input size {format_sizes([size])}. It is built for {own}. "
                f"Give the model itself, with --size {own}."
            )


def places_of(wanted: Sequence[TensorSpec], outputs: Sequence[Port]) -> list[str] | None:
    """The output for each of `wanted`: the one with its name and shape, or else the only one of its shape."""
    named = {each.name: each for each in outputs}
    names = {tensor.name for tensor in wanted}
    chosen = []
    for tensor in wanted:
        fitting = [each.name for each in outputs if each.may_be(tensor) and each.name not in names]
        if tensor.name in named and named[tensor.name].may_be(tensor):
            fitting = [tensor.name]
        if len(fitting) != 1 or fitting[0] in chosen:
            return None
        chosen += fitting
    return chosen or None


def runs_for(count: int, batches: dict[int, range]) -> list[tuple[int, int]]:
    """The profile and the batch size of each run that so many images take. The last may need padding."""
    largest = max(each[-1] for each in batches.values())
    runs = []
    for start in range(0, count, largest):
        left = min(count - start, largest)
        size, profile = min(
            (max(left, each[0]), index) for index, each in batches.items() if left <= each[-1]
        )
        runs.append((profile, size))
    return runs
