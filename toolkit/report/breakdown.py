"""Tables of what one figure hides: AP by class and size, the thresholds, and the GPU's time by module."""

from collections.abc import Iterator

from toolkit.package.sizes import format_sizes
from toolkit.records.formatting import NONE
from toolkit.records.schema import Accuracy, GpuTime, Report, Share
from toolkit.records.scores import Part, Thresholds
from toolkit.report.document import Table

_MOST_COLUMNS = 6


def tables(report: Report) -> Iterator[Table]:
    if thresholds := thresholds_of(report):
        yield _thresholds(thresholds, report)
    scored = [row for row in report.measured if row.known_accuracy and row.known_accuracy.classes]
    scored = sorted(
        (row for row in scored if not row.only_size),
        key=lambda row: (row is not report.best, row.mode == "plain"),
    )
    if columns := {row.name: row.accuracy for row in scored[:_MOST_COLUMNS] if row.accuracy}:
        yield _object_sizes(columns)
        yield _classes(columns, report.inputs.reference_classes)
    if spent := gpu_time_of(report):
        yield from _gpu_time(spent, report)


def thresholds_of(report: Report) -> Thresholds | None:
    return report.best.known_accuracy.thresholds if report.best and report.best.known_accuracy else None


def gpu_time_of(report: Report) -> GpuTime | None:
    """At the recommended batch size, or at the one that it is padded to."""
    profiled = report.best.gpu_time if report.best else ()
    batch = report.verdict.batch or report.settings.batches[-1]
    return min(profiled, key=lambda each: (each.batch < batch, abs(each.batch - batch)), default=None)


def _thresholds(thresholds: Thresholds, report: Report) -> Table:
    points = {
        "The best F1": thresholds.best_f1,
        "90% precision": thresholds.precision_90,
        "95% precision": thresholds.precision_95,
        "The default": next((each for each in thresholds.curve if each.threshold == 0.5), None),
    }
    rows = [
        [aim, f"{each.threshold:g}", f"{each.precision:.1f}%", f"{each.recall:.1f}%", f"{each.f1:.1f}"]
        if each
        else [aim, "none", NONE, NONE, NONE]
        for aim, each in points.items()
    ]
    note = (
        f"For {report.best.name if report.best else ''}, over all classes at an IoU of 0.5. They are chosen "
    )
    note += "on these images, so expect a little less on others."
    return Table(
        "Thresholds", ["For", "Threshold", "Precision", "Recall", "F1"], rows, note, chosen="The best F1"
    )


def _ap(part: Part | None) -> str:
    return f"{part.ap:.1f}" if part else NONE


def _object_sizes(columns: dict[str, Accuracy]) -> Table:
    first, *_ = columns.values()
    rows = [
        [name, f"{part.objects:,}", *(_ap(each.object_sizes.get(name)) for each in columns.values())]
        for name, part in first.object_sizes.items()
    ]
    note = "As in COCO: small is under 32x32 pixels of the image, and large is over 96x96."
    return Table("AP by object size", ["Size", "Objects", *columns], rows, note)


def _classes(columns: dict[str, Accuracy], reference: dict[str, Part]) -> Table:
    first, *_ = columns.values()
    rows = [
        [
            name,
            f"{part.objects:,}",
            _ap(reference.get(name)),
            *(_ap(each.classes.get(name)) for each in columns.values()),
        ]
        for name, part in sorted(first.classes.items(), key=lambda item: -item[1].objects)
    ]
    note = "With few objects, a class's AP is largely chance."
    return Table(
        "AP by class", ["Class", "Objects", "Reference", *columns], rows, note, is_folded=len(rows) > 12
    )


def _cells(part: Share) -> list[str]:
    return [f"{part.ms:.3f}", f"{part.share:.1%}"]


def describe_gpu_time(spent: GpuTime, report: Report) -> str:
    size = f" and {format_sizes([spent.size])}" if spent.size else ""
    return (
        f"For {report.best.name if report.best else ''} at batch {spent.batch}{size}, which takes "
        f"{spent.total_ms:.3f} ms. TensorRT's profiler gives {spent.profiled_ms:.3f} ms for the layers, "
        "with a cost of its own for each, which is taken off."
    )


def _gpu_time(spent: GpuTime, report: Report) -> Iterator[Table]:
    rows = [[each.name, *_cells(each)] for each in spent.modules]
    rows += [[f"wtk: {each.name}", *_cells(each)] for each in spent.steps]
    yield Table(
        "Where the GPU's time goes",
        ["Module", "ms", "Share"],
        rows,
        describe_gpu_time(spent, report),
        is_charted=True,
    )
    layers = [[", ".join(each.modules), each.name, *_cells(each)] for each in spent.slowest_layers]
    note = "Each is named by the main ONNX node that TensorRT fused into it."
    yield Table("The slowest layers", ["Module", "Layer", "ms", "Share"], layers, note, prose=True)
