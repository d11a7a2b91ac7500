"""What to deploy: the best throughput inside the budgets, among rows that give the right answers."""

from collections.abc import Iterator, Sequence

from toolkit.accuracy.matching import LEAST_MAP, MAX_MAP_DROP
from toolkit.analysis import cameras
from toolkit.analysis.budgets import OperatingPoint, has_budgets, inaccuracies, merit, options
from toolkit.analysis.loads import amount, is_late
from toolkit.records.formatting import names, number
from toolkit.records.schema import Rejected, Row, Settings, Tiles, Verdict
from toolkit.records.scores import Point
from toolkit.records.statistics import P99_SAMPLES, overlap

_MORE_SAMPLES = {
    "quick": "Run without --quick to take more.",
    "default": "Run wtk compare with this budget to take more.",
    "thorough": "",
}
_EMULATED = "On the CPU, FP16 mostly runs in FP32, so its accuracy is not known."


def is_verified(row: Row) -> bool:
    return row.known_accuracy is not None and row.known_accuracy.matched is not None


def scores_nothing(rows: Sequence[Row]) -> bool:
    """Whether every row that has a mAP is under the least that a working model gets."""
    scores = [each.map for row in rows if (each := row.known_accuracy) and each.map is not None]
    return bool(scores) and max(scores) < LEAST_MAP


def inaccuracy(row: Row, settings: Settings) -> str | None:
    """Why a row's answers rule it out, if they are known to."""
    return next((breach.sentence for breach in inaccuracies(row, settings)), None)


def best_f1(row: Row) -> Point | None:
    thresholds = row.known_accuracy and row.known_accuracy.thresholds
    return thresholds.best_f1 if thresholds else None


def threshold_advice(row: Row) -> str:
    """A sentence with a space before it, or nothing."""
    if (point := best_f1(row)) is None:
        return ""
    return (
        f" Use threshold={point.threshold:g}, which has the best F1: {point.precision:.0f}% precision and "
        f"{point.recall:.0f}% recall."
    )


def decide(rows: Sequence[Row], settings: Settings) -> Verdict:
    ways = [options(row, settings) for row in rows if row.status == "ok"]
    best = sorted((min(way, key=merit) for way in ways), key=merit)
    tuned = [option for option in best if option.row.mode == "tuned" and is_verified(option.row)]
    is_broken = scores_nothing([option.row for option in best])
    deployable = [option for option in tuned if not (option.row.partial or is_broken)]
    winner = deployable[0] if deployable and not deployable[0].breaches else None
    equals = [o for o in deployable[1:] if winner and not o.breaches and overlap(o.interval, winner.interval)]
    by_row = {way[0].row.key: way for way in ways}
    correct = [
        option.row for option in best if is_verified(option.row) and not inaccuracy(option.row, settings)
    ]
    by_pace = sorted((row for row in correct if not row.partial), key=lambda row: row.mixed.mean_ms)
    # Noise must not crown plain mode over its tuned twin.
    if twin := next((row for row in by_pace[1:] if _is_equal_twin(by_pace[0], row)), None):
        by_pace.sort(key=lambda row: row is not twin)
    clip, limit_ms = settings.arrivals and settings.arrivals.clip, settings.budgets.p99_ms
    watched = deployable[0].row if clip and deployable and deployable[0].load else None
    caveats = list(cameras.remarks(watched, clip, limit_ms)) if watched and clip else []
    caveats += list(_ties(winner, equals, by_row[winner.row.key])) if winner else []
    caveats += [_of_tiles(settings.tiles)] if settings.tiles and best else []
    caveats += _doubts(deployable[0], settings) if deployable else []
    caveats += [_given(option, winner, settings) for option in best if option.row.engine]
    if not winner and (unknown := [each.row for each in tuned if each.row.partial and not each.breaches]):
        caveats.append(f"Only a glance was taken at {names(unknown)}. Run wtk compare with these settings.")
    return Verdict(
        fastest=by_pace[0].key if by_pace else None,
        ties=tuple(row.key for row in by_pace[1:] if _keep_pace(row, by_pace[0])),
        # A partial row's figures flatter it, since it was warmed at fewer sizes.
        ranking=tuple(row.key for row in sorted(correct, key=lambda row: row.partial) if row.mode == "tuned"),
        recommended=winner.row.key if winner else None,
        batch=winner.batch if winner else None,
        threshold=point.threshold if winner and (point := best_f1(winner.row)) else None,
        max_batch=settings.max_batch
        if has_budgets(settings.budgets) or settings.traffic or settings.arrivals
        else None,
        cameras=cameras.most_held(watched, limit_ms) if watched else None,
        bottleneck=cameras.bottleneck(watched, clip, limit_ms) if watched and clip else None,
        equals=tuple(option.row.key for option in equals),
        nearest_miss=deployable[0].row.key if deployable and not winner else None,
        reason=_why(winner, settings) + threshold_advice(winner.row)
        if winner
        else _why_not(deployable, best, settings),
        caveats=tuple(caveats),
        losers=tuple(
            _loser(o, by_row[o.row.key], winner) for o in best if o is not winner and o not in equals
        ),
    )


def _of_tiles(tiles: Tiles) -> str:
    timed = "A timed call is one image file, from its bytes to its boxes."
    return (
        f"{timed} Pass tile={tiles.size}, overlap={tiles.overlap:g} to your calls." if tiles.size else timed
    )


def _keep_pace(first: Row, second: Row) -> bool:
    return _same_code(first, second) or overlap(first.mixed.mean_interval_ms, second.mixed.mean_interval_ms)


def _same_code(first: Row, second: Row) -> bool:
    """On the CPU, ONNX Runtime's modes differ only in the warm-up."""
    return all(
        (row.backend, row.precision, row.device) == ("ort", first.precision, "cpu") for row in (first, second)
    )


def _is_equal_twin(plain: Row, other: Row) -> bool:
    is_twin = (other.backend, other.precision, other.mode) == (plain.backend, plain.precision, "tuned")
    return is_twin and _keep_pace(plain, other)


def _why(winner: OperatingPoint, settings: Settings) -> str:
    row, budgets, kept = winner.row, settings.budgets, []
    batch = settings.tiles.batch if settings.tiles else winner.batch
    if budgets.p99_ms or winner.load:
        tail = "p99" if (winner.load or winner.timing).p99_interval_ms else "slowest call"
        budget = f" (budget {budgets.p99_ms:g} ms)" if budgets.p99_ms else ""
        kept.append(f"{tail} {number(winner.tail_ms)} ms{budget}")
    if budgets.cold_start_s and row.cold:
        kept.append(f"cold start {number(row.cold.ready_s)} s (budget {budgets.cold_start_s:g} s)")
    if budgets.memory_mb and row.gpu_memory:
        kept.append(f"GPU memory {row.gpu_memory.peak_mb:,} MB (budget {budgets.memory_mb:,.0f} MB)")
    if budgets.min_map and row.accuracy and row.accuracy.map is not None:
        kept.append(f"{row.accuracy.map:.2f} mAP (at least {budgets.min_map:g})")
    if (load := winner.load) and load.cameras and (clip := settings.arrivals and settings.arrivals.clip):
        kept.append(f"and {load.cameras.dropped:.1%} of the frames dropped")
        return (
            f"Deploy {row.name}, with watch and batches of up to {batch}: it holds {amount(load)} of "
            f"{cameras.described(clip)}, with {', '.join(kept)}."
        ) + " That is the most that held." * bool(winner.rates)
    if load:
        rank = "That is the highest rate that held" if winner.rates else "It has the best throughput of those"
        return (
            f"Deploy {row.name}, with submit and batches of up to {batch}: it serves "
            f"{number(load.rate)} requests/s with {', '.join(kept)}. {rank} inside the budgets."
        )
    what = (
        f"{row.name}, in batches of up to {batch}"
        if settings.traffic or settings.tiles
        else f"{row.name} {winner.where}"
    )
    rate = f"{number(winner.images_per_s)} images/s" + (" on this traffic" if settings.traffic else "")
    among = f"inside the budgets, with {', '.join(kept)}" if kept else "of tuned calls with correct results"
    sentence = f"Deploy {what}: {rate} is the best throughput {among}."
    if streamed := row.stream_images_per_s:
        sentence += f" detector.stream gives {number(streamed)} images/s at batch {settings.max_batch}."
    return sentence


def _why_not(
    deployable: Sequence[OperatingPoint], measured: Sequence[OperatingPoint], settings: Settings
) -> str:
    rows = [option.row for option in measured]
    if scores_nothing(rows):
        return (
            f"Nothing is recommended, since the model scores under {LEAST_MAP} mAP. The likely causes: it is "
            "fed with another normalisation or colour order than it was trained with (--pixel-range, "
            "--mean, --std, --bgr); its outputs are misread (--head, --box-format); its weights are "
            "untrained or were not loaded (--weights); or the annotations have other classes or are for "
            "other images. The export's preview shows the boxes that it finds."
        )
    if deployable:
        nearest = deployable[0]
        misses = " ".join(breach.sentence for breach in nearest.breaches)
        if nearest.load and not nearest.rates and settings.budgets.p99_ms:
            misses += f" --{'cameras' if nearest.load.cameras else 'rate'} max finds what it can hold."
        return (
            f"Nothing that toolkit.load can run is inside the budgets. The closest is {nearest.row.name}. "
            f"{misses}"
        )
    if rows and all(row.is_emulated for row in rows):
        return f"Nothing is recommended. {_EMULATED} Compare on a GPU, or with --precision fp32."
    if any(row.mode == "tuned" and not row.partial for row in rows):
        return (
            f"Not verified, so nothing is recommended. No box scored {settings.threshold:g} or more, or "
            "nearly every cell's did, or there was no reference. The likely causes: it takes another "
            "normalisation or colour order (--pixel-range, --mean, --std, --bgr); its outputs are misread "
            "(--head); or the images have nothing that it can find (--images, --threshold)."
        )
    extent = " in full" if any(row.mode == "tuned" for row in rows) else ""
    return f"Tuned mode was not measured{extent}, so nothing is recommended."


def _given(option: OperatingPoint, winner: OperatingPoint | None, settings: Settings) -> str:
    row, accuracy = option.row, option.row.accuracy
    if wrong := inaccuracy(row, settings):
        return f"Your engine {row.name} is not correct. {wrong}"
    if accuracy is None or accuracy.matched is None:
        return f"Your engine {row.name} is not verified."
    score = "" if accuracy.map is None else f" and scores {accuracy.map:.2f} mAP"
    sentence = f"Your engine {row.name} matches {accuracy.matched:.1%} of the reference{score}."
    own = row.batches[-1]
    if winner and own.device_p50_ms and (best_ms := winner.row.batches[-1].device_p50_ms):
        sentence += (
            f" At batch {own.batch} it takes {number(own.device_p50_ms)} ms on the GPU, against "
            f"{number(best_ms)} ms for {winner.row.name}."
        )
    return sentence


def _ties(
    winner: OperatingPoint, equals: Sequence[OperatingPoint], own: Sequence[OperatingPoint]
) -> Iterator[str]:
    if equals:
        yield f"It is a tie with {names(option.row for option in equals)}: their intervals overlap."
    smallest = next(
        o for o in own if o is winner or (not o.breaches and overlap(o.interval, winner.interval))
    )
    if smallest is not winner:
        yield f"Batch {smallest.batch} ties with batch {winner.batch}, and its calls are shorter."


def _doubts(best: OperatingPoint, settings: Settings) -> Iterator[str]:
    count = best.load.requests if best.load else len(best.timing.samples_ms)
    interval = (best.load or best.timing).p99_interval_ms
    if (limit := settings.budgets.p99_ms) and interval is None:
        yield (
            f"{count} samples are too few for a p99, which needs {P99_SAMPLES}, so the slowest call is used. "
            + (
                "Give longer traffic."
                if settings.traffic and not best.load
                else _MORE_SAMPLES[settings.protocol]
            )
        ).strip()
    elif limit and interval and interval[0] <= limit < interval[1]:
        yield f"The p99 is a close call: its interval is {number(interval[0])} to {number(interval[1])} ms."
    if settings.budgets.memory_mb and best.row.device == "cpu":
        yield "The budget for GPU memory was not checked, since this ran on the CPU."
    if settings.max_map_drop != MAX_MAP_DROP and best.row.accuracy and best.row.accuracy.map_drop is None:
        yield "The budget for mAP was not checked, since the run had no --annotations."
    if best.rates and not best.breaches and best.rates[0] == best.rates[1]:
        yield "No higher rate was tried. Run wtk compare again with this budget to find the highest."
    if (
        best.rates
        and not (best.breaches or (best.load and best.load.cameras))
        and any(is_late(each, limit) for each in best.row.load if each.rate == best.rates[1] > best.rates[0])
    ):
        yield "At the next rate the generator itself ran late, so more may hold with remote clients."
    if settings.traffic and not best.load and count < len(settings.traffic.sizes):
        yield f"Its replay ran out of time after {count:,} of {len(settings.traffic.sizes):,} calls."


def _loser(option: OperatingPoint, own: Sequence[OperatingPoint], winner: OperatingPoint | None) -> Rejected:
    rate = f"{number(option.images_per_s)} images/s {option.where}"
    if option.breaches:
        reason = " ".join(breach.sentence for breach in option.breaches)
    elif option.row.is_emulated:
        reason = _EMULATED
    elif not is_verified(option.row):
        reason = "Its results are not verified."
    elif winner and _same_code(option.row, winner.row):
        reason = (
            f"It gives {rate}. Once warm it runs the same code as tuned mode, so any difference is noise "
            "between their processes, which the intervals do not cover."
        )
    elif option.row.beaten_by and option.row.partial:
        reason = f"It is slower than {option.row.beaten_by.name}: {rate}."
    elif winner and option.interval[1] < winner.interval[0]:
        capped = any(other.images_per_s > option.images_per_s for other in own)
        reason = f"It is slower: {rate}" + ("; its faster sizes break the p99 budget." if capped else ".")
    else:
        what = "an engine that wtk did not build" if option.row.engine else "plain mode"
        reason = f"It gives {rate}, but toolkit.load does not run {what}."
    return Rejected(
        row=option.row.key, broke=tuple(breach.budget for breach in option.breaches), reason=reason
    )
