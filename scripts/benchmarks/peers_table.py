"""The rows and the targets for the models beside their peers."""

from benchmarks.running import MODELS
from toolkit.records.formatting import number

HEADERS = [
    "Model",
    "Runtime",
    "Batch 1, ms",
    "Batch 8, ms",
    "Batches 1 to 8 in turn, ms",
    "A 1080p frame, ms",
    "Slowest first call at 2 to 8, ms",
    "Matched",
]
_CALLS = ("1", "8", "rotation")
_ONE_PROFILE = "Polygraphy, one profile"
_SPEEDUPS = {("yolo320", "1"): 4, ("yolo320", "rotation"): 5, ("detr", "1"): 1.7, ("detr", "8"): 1.4}


def _at(call):
    return {"rotation": "batches 1 to 8 in turn", "frame": "a 1080p frame"}.get(call, f"batch {call}")


def _timings(key, found):
    own = found["wtk"]
    rows = {"**`toolkit.load`**": own, "the same, from a list of arrays": own.get("list", {})}
    rows |= {"the same, from pinned memory": own.get("pinned", {})}
    rows |= {"the same, resizing on the CPU": own.get("cpu_resize", {})}
    rows |= {"bare graph replay": own.get("floor", {})} | {k: v for k, v in found.items() if k != "wtk"}
    for name, each in rows.items():
        figures = (number(each.get(figure)) for figure in (*_CALLS, "frame", "slowest_first_ms"))
        matched = "-" if each.get("matched") is None else f"{each['matched']:.0%}"
        yield [MODELS[key][0], name, *figures, matched]


def _targets(key, found):
    """Each as its name, what was measured, the target, and whether it is met."""
    model, own = MODELS[key][0], found["wtk"]
    for name, each in found.items():
        if "failed" in each:
            yield f"{model} in {name}", each["failed"], "runs", False
    if "failed" in own:
        return
    peers = {name: each for name, each in found.items() if name != "wtk" and "rotation" in each}
    for (which, call), wanted in _SPEEDUPS.items():
        if which == key and _ONE_PROFILE in peers:
            ratio = peers[_ONE_PROFILE][call] / own[call]
            yield (
                f"{model}, {_at(call)}, against {_ONE_PROFILE}",
                f"{ratio:.1f}x",
                f"{wanted}x",
                ratio >= wanted,
            )
    if peers:
        least = min(each.get("matched") or 0 for each in peers.values())
        yield f"{model}, the least share of boxes that a peer matches", f"{least:.0%}", "95%", least >= 0.95
        ratio, name, call = min(
            (each[call] / own[call], name, call)
            for name, each in peers.items()
            for call in (*_CALLS, "frame")
            if call in each
        )
        yield f"{model}, against the nearest peer: {name}, {_at(call)}", f"{ratio:.2f}x", "faster", ratio > 1
    for call in ("1", "8"):
        ratio = own[call] / own["floor"][call]
        yield f"{model}, {_at(call)}, over the bare replay", f"{ratio:.2f}", "1.3", ratio <= 1.3
    share, first = own["stream_share"], own["first_over_warm"]
    yield (
        f"{model}, `stream`, of the bare replay on its best number of streams",
        f"{share:.0%}",
        "90%",
        share >= 0.9,
    )
    yield f"{model}, the worst first call over its warm median", f"{first:.2f}", "2", first <= 2
    for where, megabytes in own.get("growth_mb", {}).items():
        yield f"{model}, growth in {where} memory", f"{megabytes:.1f} MB", "none", megabytes < 1
    for name, each in peers.items():
        if "map" in each and "map" in own:
            scores = f"{own['map']:.2f} and {each['map']:.2f}"
            yield (
                f"{model}, mAP, and that of {name}",
                scores,
                "within 0.1",
                abs(own["map"] - each["map"]) <= 0.1,
            )


def rows(results):
    return [row for key, found in results.items() for row in _timings(key, found)]


def targets(results):
    for key, found in results.items():
        yield from _targets(key, found)
