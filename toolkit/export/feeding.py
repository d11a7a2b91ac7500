"""How a model gets its images: by the user's flags, the model's own word, or its layout's custom."""

from dataclasses import replace

from toolkit.errors import BadInput
from toolkit.export.layouts import every_layout
from toolkit.export.layouts.layout import UsualInput
from toolkit.package.literals import Head, Resize, Size, split_head
from toolkit.package.manifest import Canvas, Recipe, Rgb
from toolkit.sources.source import Source

_ZEROS, _ONES = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)


def _usual_feed(head: Head | None, recipe: Recipe) -> UsualInput:
    feed = every_layout()[head].feed if head else UsualInput()
    # YOLOX's first weights took normalised RGB, and are the only ones to need --mean.
    return replace(feed, bgr=False, std=_ONES) if recipe.mean and not any(feed.mean) else feed


def resize_for(head: Head | None, source: Source, recipe: Recipe) -> Resize:
    return recipe.resize or source.resize or _usual_feed(head, recipe).resize


def canvas_for(head: Head | None, size: Size, source: Source, recipe: Recipe) -> Canvas:
    feed, resize = _usual_feed(head, recipe), resize_for(head, source, recipe)
    if head and split_head(head)[1] == "obb" and resize == "stretch":
        raise BadInput("A rotated box that is stretched is no longer a rectangle. Drop --resize stretch.")
    is_masked, is_grey = resize == "letterbox" and source.takes_mask and head != "raw", source.channels == 1
    mean, std = _normalisation(feed, source, recipe)
    if is_grey and (
        recipe.bgr is not None or len({*(recipe.mean or _ZEROS)}) + len({*(recipe.std or _ONES)}) > 2
    ):
        raise BadInput(
            "The model takes one channel. Drop --bgr and --rgb, and give --mean and --std one number."
        )
    return Canvas(
        height=size[0],
        width=size[1],
        resize=resize,
        mean=mean,
        std=std,
        centred=feed.centred and not is_masked,
        filter=feed.filter or source.filter,
        bounds=_bounds(size, source) if resize == "letterbox" else (),
        masked=is_masked,
        bgr=not is_grey and (feed.bgr if recipe.bgr is None else recipe.bgr),
        grey=is_grey,
    )


def _normalisation(feed: UsualInput, source: Source, recipe: Recipe) -> tuple[Rgb, Rgb]:
    """For pixels in 0..1."""
    if source.takes_bytes and (recipe.mean or recipe.std or recipe.pixel_range == 1):
        raise BadInput(
            "The model takes uint8 pixels, and scales them itself. Drop --mean, --std and --pixel-range."
        )
    if scale := 255 if source.takes_bytes else recipe.pixel_range:
        return _divided(recipe.mean or _ZEROS, scale), _divided(recipe.std or _ONES, scale)
    return recipe.mean or source.mean or feed.mean, recipe.std or source.std or feed.std


def _divided(values: Rgb, scale: int) -> Rgb:
    red, green, blue = values
    return red / scale, green / scale, blue / scale


def _bounds(size: Size, source: Source) -> tuple[Size, ...]:
    """The model's own, where they hold an image back from filling `size`."""
    if not source.bounds or any(size[0] <= height and size[1] <= width for height, width in source.bounds):
        return ()
    # A --size that is longer than the model's library ever uses asks for larger images, not more padding.
    longest = max(*(source.size or ()), *map(max, source.bounds))
    return source.bounds if max(size) <= -(-longest // 32) * 32 else ()
