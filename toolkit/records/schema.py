"""The records in report.json."""

from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from toolkit.images.tiling import Tiling
from toolkit.package.formats import NEWEST
from toolkit.package.literals import BackendName, Device, Head, Mode, Precision, ProtocolName, Sent, Size
from toolkit.package.manifest import Canvas, Cold, Compilation, Gpu
from toolkit.records.scores import Part, Scores
from toolkit.system.record import Record

Interval = tuple[float, float]  # 95% confidence
BudgetName = Literal["p99", "cold-start", "max-memory", "min-matched", "max-map-drop", "min-map", "rate"]
MemoryScope = Literal["process", "device"]  # device: the rise in the whole GPU's use
Bottleneck = Literal["decoding", "model", "cpu"]
StepKind = Literal["export", "engine", "reference", "row"]
CompareFinding = Literal[
    "stall",
    "switching",
    "fp16",
    "int8",
    "cpu-nodes",
    "cold-start",
    "copies",
    "neighbours",
    "pictures",
    "canvas",
    "shrunk",
    "engine",
    "class",
]
SoakFinding = Literal["drop", "drift", "leak", "freeze", "idle"]
PipelineFinding = Literal["starved", "contention", "unreadable"]
DoctorFinding = Literal[
    "failed", "kernels", "cuda-cache", "wheels", "cuda-versions", "tensorrt-support", "driver"
]
FindingKind = CompareFinding | SoakFinding | PipelineFinding | DoctorFinding


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class RowKey(Record):
    """A configuration: a backend, a precision and a mode, on a device."""

    backend: BackendName
    precision: Precision
    mode: Mode | Literal["given"]
    device: Device
    # The file of a given engine. Its precision is then the one whose floor of agreement it is held to.
    engine: str | None = Field(default=None, exclude_if=lambda name: name is None)

    @property
    def name(self) -> str:
        return self.engine or f"{self.backend} {self.precision} {self.mode}"

    @property
    def needs_build(self) -> bool:
        return self.backend == "trt" and not self.engine

    @property
    def is_emulated(self) -> bool:
        """On the CPU, FP16 operators run in FP32 unseen, so the results are not those of FP16."""
        return (self.precision, self.device) == ("fp16", "cpu")

    @property
    def key(self) -> "RowKey":
        return RowKey(**{name: getattr(self, name) for name in RowKey.model_fields})


class Share(Record):
    """A part of the GPU's time for a batch."""

    name: str
    ms: float
    share: float


class Layer(Share):
    modules: tuple[str, ...]  # whose work TensorRT fused into it


class GpuTime(Record):
    """The modules and wtk's steps add up to `total_ms`, which is the measured time."""

    batch: int
    size: Size | None
    total_ms: float
    profiled_ms: float  # the layers' sum as the profiler gave it, with its own cost
    modules: tuple[Share, ...]
    steps: tuple[Share, ...]
    slowest_layers: tuple[Layer, ...]


class BatchTimes(Record):
    batch: int
    first_calls_ms: tuple[float, ...]
    samples_ms: tuple[float, ...]
    p50_ms: float
    p50_interval_ms: Interval
    p99_ms: float
    p99_interval_ms: Interval | None  # None: too few samples for p99_ms to mean much
    images_per_s: float
    device_samples_ms: tuple[float, ...] = ()
    device_p50_ms: float | None = None


class SizeTimes(Record):
    """One of several input sizes."""

    size: Size
    batches: tuple[BatchTimes, ...]


class Rotation(Record):
    """Mixed batch sizes: each size in turn, over and over."""

    samples_ms: tuple[float, ...]
    mean_ms: float
    mean_interval_ms: Interval
    images_per_s: float


class Replay(Record):
    """The traffic's calls, from a fresh process. Fewer than were planned if they took too long."""

    samples_ms: tuple[float, ...]
    mean_ms: float
    p99_ms: float
    p99_interval_ms: Interval | None
    images_per_s: float


class Cameras(Record):
    """What a load of cameras has beyond one of requests."""

    count: int
    dropped: float  # the share of the frames that were due and gave no result
    least_share: float  # the results of the camera that got the fewest, over the mean
    cores_busy: float
    decoded_on: Device
    decoding_per_s: float  # frames, with nothing else to do
    model_per_s: float  # the same, for the model on decoded frames


class Load(Record):
    """Single requests at Poisson times, or cameras' frames. Latency counts from when each was due."""

    rate: float  # requests or frames a second
    requests: int
    p50_ms: float
    p99_ms: float  # the slowest request, if there are too few for an interval
    p99_interval_ms: Interval | None
    refused: float  # the share that met a full queue
    batches: dict[int, int]  # how many were formed of each size
    growing: bool  # the queue kept growing
    late_ms: float  # the p99 of how late the generator sent them
    cameras: Cameras | None = None


class Accuracy(Scores):
    matched: float | None  # None: not verified
    paired: int = 0
    missed: int = 0
    extra: int = 0
    map_drop: float | None = None  # below the reference's


class Memory(Record):
    peak_mb: int
    scope: MemoryScope


class Neighbours(Record):
    """Other processes that held the GPU just before or after a row."""

    count: int
    memory_mb: int


class Uneven(Record):
    """The two images whose times are furthest apart."""

    batch: int
    fastest: str
    fastest_ms: float
    slowest: str
    slowest_ms: float


class Row(RowKey):
    """What was measured for one configuration."""

    status: Literal["ok", "skipped", "failed"]
    reason: str | None = None
    runs: str | None = None  # what was called, in words
    notes: tuple[str, ...] = ()
    cold: Cold | None = None  # a restart
    first_start: Cold | None = None  # with empty caches
    compilation: Compilation | None = None  # of its engines' kernels, in place of `first_start`
    engines_sha256: tuple[str, ...] = ()  # for each input size
    cut_short: tuple[int, ...] = ()  # batch sizes that got few calls, since it cannot win
    beaten_by: RowKey | None = None  # the faster one, if that is why
    partial: bool = False  # it ran only some of the batch sizes or input sizes, and is never recommended
    only_size: Size | None = None  # of several. Its accuracy is then that on the images which go to this.
    accuracy: Accuracy | None = None
    gpu_memory: Memory | None = None
    batches: tuple[BatchTimes, ...] = ()  # with several input sizes, on the images' mix of them
    sizes: tuple[SizeTimes, ...] = ()
    rotation: Rotation | None = None
    stream_images_per_s: float | None = None  # at the largest batch size, for a tuned row measured whole
    gpu_time: tuple[GpuTime, ...] = ()  # for each batch size, of tuned TensorRT
    replay: Replay | None = None
    load: tuple[Load, ...] = ()  # by rate
    cpu_operators: dict[str, int] = {}  # nodes that a GPU row left on the CPU
    non_finite: float = 0  # the share of the timed images for which a given engine gives NaN or infinity
    neighbours: Neighbours | None = None
    uneven: Uneven | None = None  # only where time depends on the picture
    machine: str | None = None  # in a fleet's report, the GPU type that it ran on
    dollars_per_million: float | None = None  # images, at its best size for the budgets
    dollars_per_camera_month: float | None = None

    @property
    def mixed(self) -> Rotation:
        """A measured row's timing with mixed batch sizes."""
        assert self.rotation
        return self.rotation

    @property
    def known_accuracy(self) -> Accuracy | None:
        return None if self.is_emulated else self.accuracy


class Environment(Record):
    python: str
    system: str
    cpu: str
    cores: int
    gpu: Gpu | None
    driver: str | None
    versions: dict[str, str]
    gpu_type: str | None = None  # as Ray names it
    dollars_per_hour: float | None = None


class Model(Record):
    name: str
    head: Head
    canvas: Canvas | None
    onnx_sha256: dict[Precision, str]
    further_sizes: tuple[Size, ...] = ()
    fixed_batch: int | None = None  # the only batch size that its ONNX file takes
    outgrows_fp16: bool = False

    @property
    def sizes(self) -> tuple[Size, ...]:
        return (self.canvas.size, *self.further_sizes) if self.canvas else ()


class Budgets(Record):
    """What makes a row correct is in `Settings.floors` and `Settings.max_map_drop`."""

    p99_ms: float | None = None
    cold_start_s: float | None = None
    memory_mb: float | None = None
    min_map: float | None = None


class Replayed(Record):
    name: str
    calls: int  # in the whole traffic
    sizes: tuple[int, ...]  # of the calls that every row replays, in order


class Clip(Record):
    """A video that stands in for cameras."""

    name: str
    sha256: str  # of the part that is played
    codec: str
    width: int
    height: int
    fps: float  # at which it is played
    held_frames: int  # by which its B-frames delay a decoder

    @property
    def held_s(self) -> float:
        return self.held_frames / self.fps


class Arrivals(Record):
    rate: float | None  # None: the highest inside the p99 budget
    input: Sent | Clip

    @property
    def clip(self) -> Clip | None:
        return self.input if isinstance(self.input, Clip) else None


class Tiles(Record):
    """With these, a timed call is one image file, from its bytes to its boxes. It counts as batch 1."""

    size: Size | None  # None: the whole picture, timed in the same way
    overlap: float
    batch: int = 1  # the most tiles that run together

    @property
    def tiling(self) -> Tiling | None:
        return Tiling(self.size, self.overlap) if self.size else None


class Settings(Record):
    batches: tuple[int, ...]
    device: Device
    threshold: float
    protocol: ProtocolName
    max_profiles: int | None = None
    floors: dict[Precision, float]
    max_map_drop: float
    budgets: Budgets = Budgets()
    traffic: Replayed | None = None
    arrivals: Arrivals | None = None
    eligible: tuple[int, ...] = Field(default=(), exclude=True)  # sizes for the verdict, if not all
    tiles: Tiles | None = None

    @property
    def max_batch(self) -> int:
        """That the detector was loaded with."""
        return self.tiles.batch if self.tiles else self.batches[-1]


class Shrunk(Record):
    """The images that the model sees at a quarter of their size or less."""

    images: int
    factor: float  # the median


class SourceRun(Record):
    """The model as its own library runs it."""

    library: str
    boxes: int  # that it finds at the threshold
    matched: int  # how many of those the reference finds too
    better_flags: str | None = None  # for `wtk export`, to come nearer to the library's fit


class Inputs(Record):
    count: int
    sha256: str  # of the files and of their pixels on the canvas
    files_sha256: str | None = None
    reference: str  # what the rows' results were matched against, in words
    annotated: int = 0  # how many of the images the annotations cover
    annotations_sha256: str | None = None
    objects: int = 0  # that are annotated
    crowds: int = 0  # those of them that are marked iscrowd, which mAP leaves out
    map_limit: int | None = None  # on an image's boxes of a class, where COCO's is too low for the data
    reference_map: float | None = None
    reference_classes: dict[str, Part] = {}
    source_map: float | None = None  # in the model's own library; only beside `source`
    source: SourceRun | None = None
    size_mix: tuple[int, ...] = ()  # how many of the images go to each input size
    shrunk: Shrunk | None = None


class Rejected(Record):
    row: RowKey
    broke: tuple[BudgetName, ...]
    reason: str


class Verdict(Record):
    fastest: RowKey | None = None  # of the correct rows, with mixed sizes, whatever the budgets
    ties: tuple[RowKey, ...] = ()  # with the fastest
    ranking: tuple[RowKey, ...] = ()  # the correct rows that `toolkit.load` can give, best first
    recommended: RowKey | None = None  # the first of those, if it is inside the budgets
    batch: int | None = None  # its size with the best throughput inside them
    threshold: float | None = None  # of its best F1
    max_batch: int | None = None  # the largest size that was warmed up, where the budgets depend on it
    cameras: int | None = None  # the most that held
    bottleneck: Bottleneck | None = None  # of the cameras
    equals: tuple[RowKey, ...] = ()  # rows that tie with the recommended one
    nearest_miss: RowKey | None = None
    reason: str = ""
    caveats: tuple[str, ...] = ()
    losers: tuple[Rejected, ...] = ()
    provisional: RowKey | None = None  # what an unfinished run would recommend


class Finding(Record):
    kind: FindingKind
    title: str
    rows: tuple[RowKey, ...] = ()
    evidence: tuple[str, ...]  # measured
    cause: str = ""  # not measured, and worded so
    remedy: str


class Box(Record):
    corners: tuple[float, float, float, float]  # in the picture's pixels
    score: float
    label: str
    paired: bool
    # Drawn in place of the corners, for more than a box: lines as x, y, x, y. One of no length is a dot.
    strokes: tuple[tuple[float, ...], ...] = ()


class WorstImage(Record):
    """An image on which a row is furthest from the reference."""

    name: str
    row: RowKey
    width: int
    height: int
    jpeg: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9+/=]*$")]  # base64
    reference: tuple[Box, ...]
    found: tuple[Box, ...]


class Step(Record):
    """A part of a comparison. Those that ran side by side overlap."""

    name: str
    kind: StepKind
    start_s: float  # from the start of the command
    seconds: float

    @property
    def end_s(self) -> float:
        return self.start_s + self.seconds


class Machine(Record):
    """One GPU type's part of a fleet's report, apart from its rows."""

    name: str
    complete: bool = True
    failure: str | None = None  # why it has no rows
    environment: Environment | None = None
    inputs: Inputs | None = None
    verdict: Verdict = Verdict()
    findings: tuple[Finding, ...] = ()
    pictures: tuple[WorstImage, ...] = ()
    steps: tuple[Step, ...] = ()


class Study(Record):
    """What the files of `wtk soak`, `wtk pipeline` and `wtk doctor` share."""

    format: int = NEWEST["report"]
    tool: Literal["wtk"] = "wtk"
    kind: str  # the command's name
    created: str = Field(default_factory=_now)
    complete: bool = False
    environment: Environment
    command: str | None = None
    summary: str = ""
    passed: bool = True
    findings: tuple[Finding, ...] = ()


class RowStudy(Study):
    """A study of one row of a package."""

    model: Model
    row: RowKey
    notes: tuple[str, ...] = ()
    failure: str | None = None  # what ended it early, other than Ctrl-C


class Report(Record):
    format: int = NEWEST["report"]
    tool: Literal["wtk"] = "wtk"
    created: str = Field(default_factory=_now)
    complete: bool
    environment: Environment
    model: Model
    settings: Settings
    inputs: Inputs
    verdict: Verdict
    rows: tuple[Row, ...]
    findings: tuple[Finding, ...] = ()
    pictures: tuple[WorstImage, ...] = ()
    steps: tuple[Step, ...] = ()
    command: str | None = None
    machines: tuple[Machine, ...] = ()  # a fleet's; the environment and the verdict are then the best one's
    purchase: str | None = None  # which of them to buy, in a sentence

    @property
    def measured(self) -> list[Row]:
        return [row for row in self.rows if row.status == "ok"]

    def row(self, key: RowKey | None) -> Row | None:
        return next((row for row in self.measured if row.key == key), None)

    @property
    def best(self) -> Row | None:
        """The recommended row, or else the one that comes nearest."""
        verdict = self.verdict
        key = self.recommended or verdict.provisional or verdict.nearest_miss or verdict.fastest
        whole = [row for row in self.measured if not row.partial]
        return self.row(key) or min(whole, key=lambda row: row.mixed.mean_ms, default=None)

    @property
    def recommended(self) -> RowKey | None:
        """This run's own choice. An interrupted run's verdict only carries an earlier one."""
        return self.verdict.recommended if self.complete else None
