"""The records in pipeline.json."""

from statistics import median
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from toolkit.records.schema import RowStudy
from toolkit.system.record import Record

DecodedOn = Literal["cpu", "gpu"]


class Pass(Record):
    images: PositiveInt
    seconds: PositiveFloat
    waited_s: NonNegativeFloat  # of those, inference stood still for want of decoded images

    @property
    def images_per_s(self) -> float:
        return self.images / self.seconds


class SweepSetting(Record):
    workers: PositiveInt
    batch: PositiveInt
    decode: DecodedOn = "cpu"


class Cell(SweepSetting):
    passes: Annotated[tuple[Pass, ...], Field(min_length=1)]
    images_per_s: float = 0  # the median pass's
    waiting: float = 0  # the share of the time
    bound: Literal["decoding", "gpu", "model"] | None = None  # model: inference, where that is on the CPU

    @property
    def rate(self) -> float:
        return median(each.images_per_s for each in self.passes)


class Sweep(RowStudy):
    kind: Literal["pipeline"] = "pipeline"
    workers: tuple[PositiveInt, ...]
    batches: tuple[PositiveInt, ...]
    images: int  # how many files went round
    megapixels: float  # their median
    unreadable: tuple[str, ...] = ()
    decoding_alone: dict[int, PositiveFloat] = {}  # images/s by workers
    gpu_decoding_alone: dict[int, PositiveFloat] = {}
    inference_alone: dict[int, PositiveFloat] = {}  # images/s by batch
    cells: tuple[Cell, ...] = ()
    best: SweepSetting | None = None
    recommended: SweepSetting | None = None  # the smallest within 5% of the best

    @property
    def decoders(self) -> tuple[DecodedOn, ...]:
        return ("cpu", "gpu") if self.gpu_decoding_alone else ("cpu",)

    def cell(self, workers: int, batch: int, decode: DecodedOn = "cpu") -> Cell | None:
        wanted = workers, batch, decode
        return next((each for each in self.cells if (each.workers, each.batch, each.decode) == wanted), None)

    def decoded_alone(self, workers: int, decode: DecodedOn) -> float | None:
        return (self.gpu_decoding_alone if decode == "gpu" else self.decoding_alone).get(workers)

    @property
    def chosen(self) -> Cell | None:
        return self.cell(**dict(self.recommended)) if self.recommended else None
