"""The records in a package's manifest.json."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, StringConstraints, model_validator

from toolkit.package.formats import NEWEST
from toolkit.package.literals import (
    CANDIDATES,
    BoxesOf,
    BoxFormat,
    Filter,
    Head,
    Library,
    Mode,
    Precision,
    Resize,
    Size,
    output_names,
)
from toolkit.package.sizes import format_sizes
from toolkit.system.record import Record

Rgb = tuple[float, float, float]
# A bare name, so that a manifest cannot point wtk at files outside its folder.
FileName = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")]


class Artifact(Record):
    file: FileName
    sha256: str
    bytes: int


class TensorSpec(Record):
    name: str
    dtype: Annotated[str, StringConstraints(pattern=r"^(bool|object|u?int(8|16|32|64)|b?float(16|32|64))$")]
    shape: tuple[NonNegativeInt | None, ...]  # without the batch axis; None where it depends on the data


class Canvas(Record):
    """How an image becomes the network's input."""

    height: PositiveInt
    width: PositiveInt
    resize: Resize
    mean: Rgb = (0.0, 0.0, 0.0)
    std: Rgb = (1.0, 1.0, 1.0)
    centred: bool = True  # False: a letterboxed image lies at the top left
    bgr: bool = False  # the graph reverses the channels for the network
    grey: bool = False  # the graph makes one channel of them
    filter: Filter = "bilinear"
    # A letterboxed image is scaled no further than to fill one of these heights and widths.
    bounds: tuple[tuple[PositiveInt, PositiveInt], ...] = ()
    # As transformers and torchvision pad: the image's sides are rounded down, the padding is zero once
    # normalised, and the network is told where the image ends. The graph finds the padding by its colour.
    masked: bool = False

    @property
    def size(self) -> Size:
        return self.height, self.width

    @property
    def padding(self) -> tuple[int, int, int]:
        """The grey that YOLO models are trained with, or one beside it that no JPEG decodes to."""
        return 114, 114 + self.masked, 114


class Arrangement(Record):
    """Where a model's outputs differ from the usual ones for its head."""

    transposed: bool = False  # the last two axes are swapped
    box_format: BoxFormat | None = None
    columns: tuple[int, ...] | None = None  # of [batch, N, 6]: those of the box, the score and the label
    logits: bool | None = None  # whether the scores still need a sigmoid or a softmax
    background: int | None = None  # a column of class scores that is no class
    untrained_class: bool = False  # the column of its one class means nothing, so objectness is the score
    # The shape of what a task adds at the end of each row: a mask's weights, the keypoints or the angle.
    further: tuple[PositiveInt, ...] = ()


class Recipe(Record):
    """What `wtk export` was asked for. None leaves the choice to the model."""

    model: str  # a saved manifest has no folder here or in `weights`; see origins.py
    weights: str | None = None
    sizes: tuple[Size, ...] = ()
    head: Head | None = None
    resize: Resize | None = None
    iou: float | None = None
    agnostic: bool = False
    nms: bool = False  # in the graph
    mean: Rgb | None = None
    std: Rgb | None = None
    trust_pickle: bool = False
    box_format: BoxFormat | None = None
    model_output: tuple[str, ...] | None = None
    bgr: bool | None = None
    pixel_range: Literal[1, 255] | None = None  # `mean` and `std` are in that range too
    boxes_of: BoxesOf | None = None
    names: tuple[str, ...] = ()  # of the classes, in place of the model's own
    are_names_renumbered: bool = False  # they are COCO categories, whose ids do not count from 0

    @property
    def overrules_reading(self) -> bool:
        """Whether it changes how the model is fed or read, so that its own library is no yardstick."""
        is_fed_otherwise = self.mean or self.std or self.bgr or self.pixel_range
        return bool(
            is_fed_otherwise or self.head or self.box_format or self.agnostic or self.boxes_of == "canvas"
        )

    def at_sizes(self, sizes: Sequence[Size]) -> "Recipe":
        return self.model_copy(update={"sizes": tuple(sizes)})


class Calibration(Record):
    """How wtk chose an INT8 graph's scales, and checked them."""

    method: str
    images: int
    sha256: str  # of those images' contents
    held_out: int  # further images, on which `Graph.matched` was measured
    score_shift: float  # the mean change in a box's score there
    arithmetic: float  # the share of all multiplications that is in INT8
    returned: tuple[str, ...]  # the layers that went back to FP16, the most harmful first


class Quantization(Record):
    layers: int  # in INT8
    convolutions: int  # in INT8
    all_convolutions: int
    calibration: Calibration | None = None  # None: the model came with its own quantizers


class Graph(Record):
    onnx: Artifact
    data: Artifact | None = None  # the weights, where input sizes share them or they pass ONNX's 2 GB limit
    matched: float | None = None  # agreement with PyTorch at export; None: not verified
    kept_fp32: tuple[str, ...] = ()  # nodes whose values FP16 cannot hold
    quantization: Quantization | None = None

    @property
    def sha256(self) -> str:
        """Changes whenever the graph or its weights do."""
        return self.onnx.sha256 + (f"+{self.data.sha256}" if self.data else "")


class Profile(Record):
    min: int
    opt: int
    max: int


class ProfileGoal(Record):
    """What an engine's profiles were planned for."""

    traffic: dict[int, int] = {}  # calls at each batch size
    max_profiles: int | None = None


class Gpu(Record):
    name: str
    compute_capability: str
    memory_mb: int
    cuda: str  # the newest CUDA release that the driver supports
    uuid: str


class Cold(Record):
    """Seconds from process start to the first result, by phase."""

    python_s: float
    imports_s: float
    cuda_s: float
    load_s: float
    prepare_s: float
    first_result_s: float
    ready_s: float


class Compilation(Record):
    """An engine's kernels, compiled side by side. A start without their cache does it all in one process."""

    seconds: float
    processes: int


class Engine(Record):
    plan: Artifact
    precision: Precision
    mode: Mode  # plain: the one-profile engine that `wtk compare` sets beside the tuned one
    library: Library
    version: str
    gpu: Gpu | None  # None: built without one
    profiles: tuple[Profile, ...]
    batches: Annotated[tuple[PositiveInt, ...], Field(min_length=1)]
    onnx_sha256: str
    build_s: float
    builder: int = 1  # the revision of wtk's builder, by which its known faults are told
    cache: Artifact | None = None  # TensorRT-RTX's compiled kernels
    checked: bool = False  # it has run on `gpu` and did not disagree with the reference
    matched: float | None = None
    first_start: Cold | None = None  # the start that filled the kernel cache
    demand: ProfileGoal = ProfileGoal()
    compilation: Compilation | None = None  # in place of `first_start`

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        covered = all(any(each.min <= size <= each.max for each in self.profiles) for size in self.batches)
        if not covered or list(self.batches) != sorted(self.batches):
            raise ValueError("its batch sizes are out of order, or outside its profiles")
        return self


class TimingCache(Record):
    """What `tensorrt` has timed in all the builds so far. It holds for one release and one GPU model."""

    content: Artifact
    version: str
    gpu: str


class Variant(Record):
    """What a package holds for one input size."""

    canvas: Canvas | None  # None: the input is not an image
    input: TensorSpec
    outputs: tuple[TensorSpec, ...]
    is_cut: bool = False  # the model gives more boxes than the graph has rows for
    fixed_batch: PositiveInt | None = None  # the only batch size that the graph takes
    decoded_from: tuple[TensorSpec, ...] = ()  # the network's own outputs that the head reads
    graphs: Annotated[dict[Precision, Graph], Field(min_length=1)]
    torch: Artifact | None = None
    reference: Artifact | None = None
    engines: tuple[Engine, ...] = ()

    @property
    def name(self) -> str:
        return format_sizes([self.canvas.size] if self.canvas else [])

    def engine(self, precision: Precision, mode: Mode = "tuned") -> Engine | None:
        return next((e for e in self.engines if (e.precision, e.mode) == (precision, mode)), None)

    def with_engines(self, engines: Iterable[Engine]) -> "Variant":
        return self.model_copy(update={"engines": tuple(engines)})


class Manifest(Record):
    format: int = NEWEST["package"]
    tool: Literal["wtk"] = "wtk"
    versions: dict[str, str]
    recipe: Recipe
    origin: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{32}$")] | None = None  # see origins.py
    fingerprint: str  # of the source model's code and weights
    head: Head
    nms_iou: float | None = None  # None: the head needs no NMS
    agnostic: bool = False  # NMS suppresses across classes
    max_detections: PositiveInt | None = None  # the model's own limit for an image
    labels: tuple[str, ...] = ()
    layout: Arrangement = Arrangement()
    proven_batches: tuple[int, ...] = ()
    variants: Annotated[tuple[Variant, ...], Field(min_length=1)]
    is_saturated: bool = False  # the model found a box in nearly every cell, so no agreement means anything
    timing_cache: TimingCache | None = None
    is_private: bool = False  # its files may hold the user's images and paths, as they did before format 3

    @model_validator(mode="after")
    def _check_tensors(self) -> Self:
        if len(self.variants) > max(1, len(set(self.sizes))):
            raise ValueError("an input size is missing or repeated")
        if len({frozenset(each.graphs) for each in self.variants}) > 1:
            raise ValueError("the input sizes have different precisions")
        for each in self.variants if self.head != "raw" else ():
            if not each.canvas or (each.input.dtype, each.input.shape) != ("uint8", (*each.canvas.size, 3)):
                raise ValueError("the canvas is not the size of the input. To change the size, export again")
            names = output_names(self.head, self.gives_candidates)
            if [output.name for output in each.outputs] != names:
                raise ValueError(f"the outputs are not {' and '.join(', '.join(names).rsplit(', ', 1))}")
        return self

    @property
    def sizes(self) -> tuple[Size, ...]:
        """Empty if the input is not an image."""
        return tuple(each.canvas.size for each in self.variants if each.canvas)

    @property
    def fixed_batch(self) -> int | None:
        return next(filter(None, (each.fixed_batch for each in self.variants)), None)

    @property
    def precisions(self) -> tuple[Precision, ...]:
        return tuple(self.variants[0].graphs)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """What the input sizes' outputs have in common: a side that differs is None."""
        if len(self.variants) == 1:
            return self.variants[0].outputs
        common = []
        for alike in zip(*(each.outputs for each in self.variants), strict=False):
            sides = zip(*(each.shape for each in alike), strict=False)
            shape = tuple(side[0] if len(set(side)) == 1 else None for side in sides)
            common.append(alike[0].model_copy(update={"shape": shape}))
        return tuple(common)

    @property
    def gives_candidates(self) -> bool:
        """Whether the graph ends before NMS."""
        return self.nms_iou is not None and any(each.name == CANDIDATES for each in self.variants[0].outputs)

    @property
    def further_outputs(self) -> tuple[TensorSpec, ...]:
        """The task's, which follow the boxes."""
        return self.outputs[1 if self.gives_candidates else 3 :]

    @property
    def has_torch(self) -> bool:
        return all(each.torch for each in self.variants)

    @property
    def outgrows_fp16(self) -> bool:
        """Whether some values need FP32. The FP16 graph gives them that; PyTorch's FP16 cannot."""
        return any(graph.kept_fp32 for each in self.variants for graph in each.graphs.values())

    @property
    def calibration(self) -> Calibration | None:
        """Every input size is calibrated on the same images."""
        graph = self.variants[0].graphs.get("int8")
        return graph.quantization.calibration if graph and graph.quantization else None

    @property
    def onnx_sha256(self) -> dict[Precision, str]:
        """What tells this export from any other."""
        digests = {key: "".join(each.graphs[key].sha256 for each in self.variants) for key in self.precisions}
        if len(self.variants) > 1:
            return {key: hashlib.sha256(text.encode()).hexdigest() for key, text in digests.items()}
        return digests

    def engines(self, precision: Precision, mode: Mode = "tuned") -> list[Engine]:
        """Those of the input sizes that have one."""
        return [engine for each in self.variants if (engine := each.engine(precision, mode))]

    def with_variants(self, variants: Iterable[Variant]) -> "Manifest":
        return self.model_copy(update={"variants": tuple(variants)})

    def without_engines(self) -> "Manifest":
        bare = self.with_variants(each.with_engines(()) for each in self.variants)
        return bare.model_copy(update={"timing_cache": None})

    def artifacts(self) -> list[Artifact]:
        found = [self.timing_cache.content if self.timing_cache else None]
        for each in self.variants:
            found += [each.torch, each.reference]
            found += [part for graph in each.graphs.values() for part in (graph.onnx, graph.data)]
            found += [part for engine in each.engines for part in (engine.plan, engine.cache)]
        return [artifact for artifact in dict.fromkeys(found) if artifact]
