"""A sweep's grid, as a table."""

from toolkit.pipeline.findings import STARVED
from toolkit.pipeline.schema import DecodedOn, Sweep
from toolkit.records import formatting
from toolkit.records.formatting import NONE, counted, number
from toolkit.report.document import Chart, Document, Table, of_study

_COLUMNS = 7  # batch sizes in a table that fits a terminal


def document(sweep: Sweep) -> Document:
    def charts() -> list[Chart]:
        from toolkit.pipeline.chart import heat_map
        from toolkit.report.plotting import chart

        note = (
            "Images/s from files to results, and what bounds each setting. The outlined one is recommended."
        )
        return [chart("Workers against batch size", note, heat_map, sweep)] if sweep.cells else []

    title = f"Pipeline of {formatting.heading(sweep)}, {sweep.row.backend} {sweep.row.precision}"
    starts = range(0, len(sweep.batches), _COLUMNS) if sweep.cells else ()
    grids = [_grid(sweep, decode, start) for decode in sweep.decoders for start in starts]
    remarks = list(sweep.notes)
    if chosen := sweep.chosen:
        load = f'toolkit.load(folder, decode="{chosen.decode}")' if len(sweep.decoders) > 1 else "detector"
        remarks.append(f"In Python: {load}.stream(paths, workers={chosen.workers}, batch={chosen.batch})")
        passes = [each.images_per_s for each in chosen.passes]
        if len(passes) > 1:
            remarks.append(
                f"Its {len(passes)} passes gave {number(min(passes))} to {number(max(passes))} images/s."
            )
    return of_study(sweep, title, grids, remarks, charts)


def _grid(sweep: Sweep, decode: DecodedOn, start: int) -> Table:
    batches = sweep.batches[start : start + _COLUMNS]

    def text(workers: int, batch: int) -> str:
        cell = sweep.cell(workers, batch, decode)
        mark = "*" * (cell is sweep.chosen)
        return f"{mark}{number(cell.rate)} {(cell.bound or ' ')[0].upper()}" if cell else NONE

    rows = [
        [
            str(workers),
            *(text(workers, batch) for batch in batches),
            number(sweep.decoded_alone(workers, decode)),
        ]
        for workers in sweep.workers
    ]
    rows.append(["Inference alone", *(number(sweep.inference_alone.get(batch)) for batch in batches), ""])
    other = (
        "G: by the GPU, with the copies and calls around it"
        if sweep.row.device == "cuda"
        else "M: by the model"
    )
    note = f"D: bound by decoding, the slower half alone or waited for {STARVED:.0%} of the time. {other}. "
    note += f"* is recommended. On {counted(sweep.images, 'file')}, from the page cache."
    headers = ["Workers", *(f"Batch {batch}" for batch in batches), "Decoding alone"]
    title = "Images/s from files to results" + f", decoded on the {decode.upper()}" * (
        len(sweep.decoders) > 1
    )
    return Table(
        title, headers, rows, note * ((batches[-1], decode) == (sweep.batches[-1], sweep.decoders[-1]))
    )
