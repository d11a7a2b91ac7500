"""The targets for the time from process start until every batch size is warm."""

LIMITS_S = {"cpu": 2, "gpu": 3.5}  # by where JPEG files are decoded


def targets(found):
    for batches, by_decoder in found.items():
        for decode, seconds in by_decoder.items():
            name = f"YOLOv5s 320, start with an engine for {batches}, decoding on the {decode}"
            yield name, f"{seconds:.2f} s", f"{LIMITS_S[decode]} s", seconds <= LIMITS_S[decode]


def targets_of_ranges(found):
    for figure, short in found["8"].items():
        ratio = found["80"][figure] / short
        yield f"Batches 1-80 over 1-8, {figure}", f"{ratio:.1f}x", "3x", ratio <= 3
