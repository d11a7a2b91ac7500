"""What to say of a model whose boxes cannot be verified."""

from collections.abc import Sequence
from pathlib import Path

from toolkit.accuracy.matching import THRESHOLD
from toolkit.export.assembly import with_channels
from toolkit.export.reading import other_feeds
from toolkit.export.trials import Trials
from toolkit.images.finding import are_bundled
from toolkit.package.manifest import Manifest
from toolkit.package.sizes import format_sizes
from toolkit.sources.source import Source


def why_unverified(source: Source, manifest: Manifest, images: Sequence[Path]) -> str:
    """The likely causes, the likeliest first."""
    whose = "wtk's own photographs" if are_bundled(images) else "your images"
    seen = (
        "finds a box in nearly every cell of"
        if manifest.is_saturated
        else f"finds nothing above {THRESHOLD} in"
    )
    causes = [
        "it takes another normalisation or order of colours (--pixel-range, --mean, --std, --bgr)",
        "its outputs are misread (--head)",
        "its weights are untrained or were not loaded (--weights)",
    ]
    if not manifest.is_saturated:
        causes.append(f"it was trained at another input size than {format_sizes(manifest.sizes)} (--size)")
        causes.append("the images have nothing that it can find (--images)")
    text = f"Detections are not verified: the model {seen} {whose}. The likely causes: {'; '.join(causes)}."
    if source.library or source.original:  # which say how it is fed
        return text
    size = manifest.sizes[0]
    if feeds := other_feeds(
        Trials(with_channels(source, size), images, size), manifest.head, manifest.recipe
    ):
        recipe = manifest.recipe
        instead = " In place of your flags, it" if recipe.mean or recipe.std or recipe.pixel_range else " It"
        text += f"{instead} does find boxes with {', or with '.join(feeds)}."
        text += " Check in the preview whether it needs --bgr too."
    return text
