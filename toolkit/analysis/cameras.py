"""How many cameras a configuration holds, and what limits that."""

from collections.abc import Iterator, Sequence

from toolkit.analysis.loads import MOST_DROPPED, holds, is_late
from toolkit.records.formatting import counted, number
from toolkit.records.schema import Bottleneck, Cameras, Clip, Load, Row

_NEAR = 0.7  # of what a stage does alone
_SUBJECTS: dict[Bottleneck, str] = {"decoding": "Decoding", "model": "The model", "cpu": "The CPU"}


def described(clip: Clip) -> str:
    return f"{clip.width}x{clip.height} {clip.codec} at {clip.fps:g} frames a second"


def most_held(row: Row, limit_ms: float | None) -> int | None:
    return max(
        (each.cameras.count for each in row.load if each.cameras and holds(each, limit_ms)), default=None
    )


def _telling(loads: Sequence[Load], limit_ms: float | None) -> tuple[Load, Cameras]:
    """The fewest cameras above the most that held, or else those."""
    above = next((at + 1 for at in reversed(range(len(loads))) if holds(loads[at], limit_ms)), 0)
    load = loads[min(above, len(loads) - 1)]
    assert load.cameras
    return load, load.cameras


def is_held_too_long(clip: Clip, limit_ms: float | None) -> bool:
    return limit_ms is not None and 1000 * clip.held_s >= limit_ms


def bottleneck(row: Row, clip: Clip, limit_ms: float | None) -> Bottleneck:
    """The slower stage, unless the GPU was left waiting while frames were lost or sent late."""
    if is_held_too_long(clip, limit_ms):
        return "decoding"
    load, cameras = _telling(row.load, limit_ms)
    has_room = load.rate < _NEAR * min(cameras.decoding_per_s, cameras.model_per_s)
    is_starved = is_late(load, limit_ms) or (has_room and cameras.dropped >= MOST_DROPPED)
    if row.device == "cuda" and is_starved and not holds(load, limit_ms):
        return "cpu"
    return "decoding" if cameras.decoding_per_s < cameras.model_per_s else "model"


def remarks(row: Row, clip: Clip, limit_ms: float | None) -> Iterator[str]:
    (load, cameras), stage = _telling(row.load, limit_ms), bottleneck(row, clip, limit_ms)

    def alone(per_s: float) -> str:
        return f"{number(per_s)} frames a second, or {counted(int(per_s / clip.fps), 'camera')}"

    if clip.held_frames:
        held = f"by up to {number(1000 * clip.held_s)} ms"
        held += ", which alone breaks the budget" * is_held_too_long(clip, limit_ms)
        yield f"The clip has B-frames, so any decoder holds frames back {held}. Set cameras to send none."
    decoder = "NVDEC" if cameras.decoded_on == "cuda" else "decoding on the CPU"
    yield (
        f"{_SUBJECTS[stage]} {'would be' if holds(load, limit_ms) else 'is'} the limit. "
        f"Alone, {decoder} does {alone(cameras.decoding_per_s)}. "
        f"The model, with its resizing, does {alone(cameras.model_per_s)}."
        + " They share the same cores."
        * (row.device == "cpu")
    )
    if stage == "cpu":
        yield (
            f"{counted(cameras.count, 'camera')} kept {cameras.cores_busy:.1f} cores busy. Python runs one "
            "thread at a time, so with cores to spare, share the cameras among several processes."
        )
