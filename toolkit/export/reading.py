"""Know, or ask. A layout is taken if it is named, or if only its signature fits. Advice is tried first."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from toolkit.errors import BadInput
from toolkit.export.layouts import every_layout
from toolkit.export.layouts.box_formats import OtherFormat
from toolkit.export.layouts.layout import Layout, Match, Misfit, Seen
from toolkit.export.layouts.roles import tables
from toolkit.export.layouts.values import describe_outputs
from toolkit.export.trials import Trial, Trials
from toolkit.package.literals import TASK_HEADS, Head
from toolkit.package.manifest import Recipe
from toolkit.runtime.tasks import task_of
from toolkit.sources.source import IMAGENET_MEAN, IMAGENET_STD, unsupported

_RAW = "--head raw keeps the outputs as they are."
_MOST_OUTPUTS = 4  # that are tried alone


def choose_reading(trials: Trials, recipe: Recipe) -> Trial:
    source = trials.source
    if recipe.head and source.head in TASK_HEADS and recipe.head != source.head:
        raise BadInput(
            f"The model's metadata says that it predicts {task_of(source.head).name}. "
            "Drop --head; the results have boxes too."
        )
    head = recipe.head or source.head
    layout = every_layout()[head] if head else _by_signature(trials, recipe)
    try:
        return trials.attempt(layout, recipe)
    except Misfit as why:
        given = describe_outputs(trials.see(layout, recipe).outputs)
        verdict = f"--head {head} does not fit that" if recipe.head else f"It cannot be read as {layout.head}"
        advice = _other_formats(trials, layout, recipe, why) or _other_heads(trials, recipe, layout)
        raise BadInput(f"The model gives {given}. {verdict}: {why}. {advice}") from None


def _matches(seen: Seen) -> Iterator[tuple[Layout, Match | Misfit]]:
    """The layouts whose shapes these outputs have."""
    for layout in (each for each in every_layout().values() if each.decoder):
        try:
            if match := layout.match(seen):
                yield layout, match
        except Misfit as why:
            yield layout, why


def _by_signature(trials: Trials, recipe: Recipe) -> Layout:
    seen = trials.see(None, recipe)
    matches = list(_matches(seen))
    signed = [
        (layout, match) for layout, match in matches if isinstance(match, Match) and match.has_signature
    ]
    signed = [each for each in signed if len(each[1].reads) == len(seen.outputs)] or signed
    given = f"The model gives {describe_outputs(seen.outputs)}"
    if named := [each for each in signed if each[0].must_be_named]:
        # A label of 0 or 1 passes for a class score, so the way that the table lies decides.
        layout, _ = min(named, key=lambda each: each[1].arrangement.transposed)
        advice = _other_heads(trials, recipe, among=[layout])
        raise BadInput(f"{given}, which looks like {task_of(layout.head).name}. {advice}")
    for word, kind in (("mask", "masks"), ("keypoint", "keypoints")):
        if any(word in name.lower() for name in seen.outputs):
            raise unsupported("The model", kind)
    if len(signed) == 1:
        return signed[0][0]
    if any(isinstance(match, Match) and not layout.must_be_named for layout, match in matches):
        raise BadInput(
            f"{given}, and nothing in that shows which layout it is. {_other_heads(trials, recipe)}"
        )
    reasons = "".join(f": {why}" for _, why in matches[:1] if isinstance(why, Misfit))
    raise BadInput(
        f"{given}, which wtk does not recognise as detections{reasons}. {_other_heads(trials, recipe)}"
    )


def _tried(trials: Trials, layout: Layout, recipe: Recipe) -> Trial | None:
    with suppress(Misfit, BadInput):
        trial = trials.attempt(layout, recipe, needs_images=True)
        return None if trial.objection else trial
    return None


def _advice(flags: Iterable[str]) -> str:
    return f"Give {' or '.join(flags)}: wtk has tried that, and it finds boxes in the check images."


def _other_formats(trials: Trials, layout: Layout, recipe: Recipe, why: Misfit) -> str | None:
    formats = why.formats if isinstance(why, OtherFormat) else ()
    tried = {each: _tried(trials, layout, recipe.model_copy(update={"box_format": each})) for each in formats}
    working = [f"--box-format {each}" for each, trial in tried.items() if trial and trial.finds]
    return _advice(working) if working else None


def _other_heads(
    trials: Trials, recipe: Recipe, failed: Layout | None = None, among: Iterable[Layout] = ()
) -> str:
    seen = trials.see(None, recipe)
    layouts = [*among] or [layout for layout, _ in _matches(seen) if layout is not failed]
    tried = {layout.head: trial for layout in layouts if (trial := _tried(trials, layout, recipe))}
    if not among:
        tried = {head: trial for head, trial in tried.items() if _is_worth_advising(trial, trials, recipe)}
    if working := [f"--head {head}" for head, trial in tried.items() if trial.finds]:
        return _advice(working)
    if working := [f"--model-output {name}" for name in _working_outputs(trials, recipe, seen)]:
        return _advice(working)
    if tried:
        return (
            f"It could be {' or '.join(tried)}, but read so it finds nothing in the check images, or a box "
            "in every cell. It may take another normalisation (--pixel-range, --mean, --std, --bgr). Or give "
            "--images with things that it can find, or name the layout with --head."
        )
    return f"wtk has tried each other --head and --box-format, and none gives sound boxes. {_RAW}"


def _is_worth_advising(trial: Trial, trials: Trials, recipe: Recipe) -> bool:
    """Any last class passes for an angle, so such a layout is advised only with its signature."""
    layout = trial.reading.layout
    match = layout.match(trials.see(layout, recipe, needs_images=True))
    return not layout.must_be_named or bool(match and match.has_signature)


def _working_outputs(trials: Trials, recipe: Recipe, seen: Seen) -> Iterator[str]:
    """Among tables of one shape. One of several strides would find boxes, and miss the other strides'."""
    names = tables(seen.outputs)
    if not 1 < len(names) <= _MOST_OUTPUTS or len({seen.outputs[name].shape for name in names}) > 1:
        return
    for name in names:
        alone = recipe.model_copy(update={"model_output": (name,)})
        signed = (
            each
            for each, match in _matches(trials.see(None, alone))
            if isinstance(match, Match) and match.has_signature
        )
        layouts = [every_layout()[recipe.head]] if recipe.head else list(signed)
        if len(layouts) == 1 and (trial := _tried(trials, layouts[0], alone)) and trial.finds:
            yield name


def other_feeds(trials: Trials, head: Head, recipe: Recipe) -> list[str]:
    """The flags for other normalisations with which the model finds boxes."""
    plain = {"mean": None, "std": None, "pixel_range": None}
    mean, std = (",".join(map(str, each)) for each in (IMAGENET_MEAN, IMAGENET_STD))
    feeds: dict[str, dict[str, object]] = {
        "--pixel-range 1": {"pixel_range": 1},
        "--pixel-range 255": {"pixel_range": 255},
        f"--mean {mean} --std {std}": {"mean": IMAGENET_MEAN, "std": IMAGENET_STD},
    }
    if recipe.mean and max(recipe.mean) > 1:
        own: dict[str, object] = {"mean": recipe.mean, "std": recipe.std, "pixel_range": 255}
        feeds = {"--pixel-range 255 and your --mean and --std": own, **feeds}
    layout = every_layout()[head]
    tried = {
        flags: _tried(trials, layout, recipe.model_copy(update=plain | feed)) for flags, feed in feeds.items()
    }
    return [flags for flags, trial in tried.items() if trial and trial.finds]
