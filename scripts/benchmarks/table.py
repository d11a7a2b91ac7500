"""The results as Markdown: the timings, then each target and whether it was met."""

from benchmarks import cameras, crowds, endurance, load, media_table, sizes, tasks, tiles, verdict
from benchmarks.running import MODELS
from toolkit.records.formatting import number

_START_S = {"cpu": 2, "gpu": 3.5}  # the target, by where JPEG files are decoded
_CALLS = ("1", "8", "rotation")
_ONE_PROFILE = "Polygraphy, one profile"
_SPEEDUPS = {("yolo320", "1"): 4, ("yolo320", "rotation"): 5, ("detr", "1"): 1.7, ("detr", "8"): 1.4}


def _table(headers, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headers, ["---"] * len(headers), *rows))


def _at(call):
    return {"rotation": "with mixed sizes", "frame": "a 1080p frame"}.get(call, f"batch {call}")


def _timings(key, found):
    own = found["wtk"]
    rows = {"**toolkit.load**": own, "the same, from a list of arrays": own.get("list", {})}
    rows |= {"the same, from pinned memory": own.get("pinned", {})}
    rows |= {"the same, resizing on the CPU": own.get("cpu_resize", {})}
    rows |= {"bare graph replay": own.get("floor", {})} | {k: v for k, v in found.items() if k != "wtk"}
    for name, each in rows.items():
        matched = (
            "failed"
            if "failed" in each
            else f"{each['matched']:.0%}"
            if each.get("matched") is not None
            else "-"
        )
        yield [
            MODELS[key][0],
            name,
            *(number(each.get(figure)) for figure in (*_CALLS, "frame", "slowest_first_ms")),
            matched,
        ]


def _targets(key, found):
    """Each as its name, what was measured, the target, and whether it is met."""
    model, own = MODELS[key][0], found["wtk"]
    if "failed" in own:
        yield model, own["failed"], "runs", False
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


def targets(results):
    for key, found in results["models"].items():
        yield from _targets(key, found)
    yield from media_table.targets(results.get("media", {}))
    yield from endurance.targets(results.get("endurance", {}))
    yield from load.targets(results.get("load", {}))
    yield from cameras.targets(results.get("cameras", {}))
    yield from tiles.targets(results.get("tiles", {}))
    yield from sizes.targets(results.get("sizes", {}))
    yield from crowds.targets(results.get("crowds", {}))
    yield from tasks.targets(results.get("tasks", {}))
    yield from verdict.targets(results.get("verdict", {}))
    for batches, by_decoder in results.get("start", {}).items():
        for decode, seconds in by_decoder.items():
            name = f"YOLOv5s 320, start with an engine for {batches}, decoding on the {decode}"
            most = _START_S[decode]
            yield name, f"{seconds:.2f} s", f"{most} s", seconds <= most
    for figure, short in results.get("ranges", {}).get("8", {}).items():
        ratio = results["ranges"]["80"][figure] / short
        yield f"Batches 1-80 over 1-8, {figure}", f"{ratio:.1f}x", "3x", ratio <= 3


def render(results):
    headers = [
        "Model",
        "",
        "Batch 1, ms",
        "Batch 8, ms",
        "1-8 with mixed sizes, ms",
        "A 1080p frame, ms",
        "Slowest first call, 2-8",
        "Matched",
    ]
    timings = [row for key, found in results["models"].items() for row in _timings(key, found)]
    verdicts = [[*cells, "yes" if met else "**no**"] for *cells, met in targets(results)]
    tables = [(headers, timings), (media_table.HEADERS, list(media_table.rows(results.get("media", {}))))]
    tables.append((load.HEADERS, list(load.rows(results.get("load", {})))))
    tables.append((tiles.HEADERS, list(tiles.rows(results.get("tiles", {})))))
    tables.append((sizes.HEADERS, list(sizes.rows(results.get("sizes", {})))))
    tables.append((crowds.HEADERS, crowds.rows(results.get("crowds", {}))))
    tables.append((tasks.HEADERS, list(tasks.rows(results.get("tasks", {})))))
    tables.append((["", "Measured", "Target", "Met"], verdicts))
    return "\n\n".join(_table(headers, rows) for headers, rows in tables if rows)
