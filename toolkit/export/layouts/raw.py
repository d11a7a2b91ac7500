"""A model's own outputs, as they are."""

from toolkit.export.layouts.layout import Layout, Match, Seen, UsualInput


def _match(seen: Seen) -> Match:
    return Match(tuple(seen.outputs), needs_nms=False)


LAYOUTS = [Layout("raw", "any outputs", _match, None, feed=UsualInput("stretch"))]
