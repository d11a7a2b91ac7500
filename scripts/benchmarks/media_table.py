"""The rows and the targets for files, video and GPU memory."""

from benchmarks.media import CLIPS, MOST_CORES
from benchmarks.media_peers import PEERS
from toolkit.records.formatting import number

HEADERS = ["YOLOv5s 640, from JPEG files", "Photographs a second", "Cores busy", "At 1080p", "Cores busy"]
_ROWS = {
    "": "**`stream`**",
    " on few": "the same, with `workers=4`, and 3 at 1080p",
    " on cpu": 'the same, with `decode="cpu"` and a worker for each core',
    " by opencv": "OpenCV threads, decoding alone",
}
_ROWS |= {f" by {name}": name for name in PEERS}


def rows(found):
    for suffix, name in _ROWS.items():
        if f"files{suffix}" in found:
            yield [
                name,
                *(
                    number(each)
                    for key in ("files", "1080p")
                    for each in found.get(key + suffix, (None, None))
                ),
            ]


def targets(found):
    """Each as its name, what was measured, the target, and whether it is met."""
    for failure in found.get("failures", ()):
        yield "Files and video", failure, "runs", False
    for threshold in (0.5, 0.001):
        if pair := found.get(f"pictures {threshold}"):
            ratio, name = (
                pair[1] / pair[0],
                f"The slowest photograph over the fastest, at threshold {threshold}",
            )
            yield name, f"{ratio:.2f} ({pair[0]:.2f} to {pair[1]:.2f} ms)", "1.5", ratio <= 1.5
    for key, name, least in ("files", "JPEG files to boxes", 5800), ("1080p", "The same at 1080p", 2500):
        most = MOST_CORES[key]
        if runs := [found[each] for each in (key, f"{key} on few") if each in found]:
            rate, cores = max(runs, key=lambda run: (run[1] <= most, run[0]))
            measured = f"{rate:,.0f} a second on {cores:.1f} cores"
            yield name, measured, f"{least:,} on {most}", rate >= least and cores <= most
    if "files" in found:
        share = found["files"][0] / found["arrays"][0]
        yield "`stream` on files, of `stream` on arrays", f"{share:.0%}", "75%", share >= 0.75
    if ms := found.get("bytes_ms"):
        yield "One JPEG's bytes, one call", f"{ms:.2f} ms", "1.6 ms", ms <= 1.6
    if pair := found.get("on_gpu"):
        yield (
            "A batch of 8 on the GPU, over the bare replay",
            f"{pair[0] / pair[1]:.2f}",
            "1.15",
            pair[0] <= 1.15 * pair[1],
        )
    for clips in CLIPS:
        if pair := found.get(f"clips {clips}"):
            share = pair[0] / pair[1]
            measured = f"{share:.0%} ({pair[0]:,.0f} frames a second)"
            yield f"1080p H.264, {clips} at once, of NVDEC alone", measured, "90%", share >= 0.9
    for key, name in ("files", "Files"), ("1080p", "1080p files"):
        if f"{key} by opencv" in found:
            share = found[f"{key} on cpu"][0] / found[f"{key} by opencv"][0]
            yield f'{name} with `decode="cpu"`, of OpenCV decoding alone', f"{share:.0%}", "80%", share >= 0.8
    if "map cpu" in found:
        gpu, cpu = found["map gpu"], found["map cpu"]
        yield (
            "DETR's mAP, GPU and CPU decoding",
            f"{gpu:.2f} and {cpu:.2f}",
            "within 0.1",
            abs(gpu - cpu) <= 0.1,
        )
