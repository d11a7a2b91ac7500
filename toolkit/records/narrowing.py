"""Setting a row beside one that was measured only in part."""

from toolkit.records import statistics
from toolkit.records.schema import Row


def narrowed(row: Row, other: Row) -> Row:
    """The row's times at only the input size and the batch sizes of `other`, if that one is partial."""
    if row.partial or not other.partial:
        return row
    timed = next((each.batches for each in row.sizes if each.size == other.only_size), row.batches)
    wanted = {times.batch for times in other.batches}
    kept = tuple(times for times in timed if times.batch in wanted)
    if not kept:
        return row
    in_turn = [ms for turn in zip(*(times.samples_ms for times in kept), strict=False) for ms in turn]
    rotation = statistics.rotation([times.batch for times in kept], in_turn)
    return row.model_copy(update={"batches": kept, "sizes": (), "rotation": rotation})


def alike(first: Row, second: Row) -> tuple[Row, Row]:
    """Both, with the times that can be compared."""
    return narrowed(first, second), narrowed(second, first)
