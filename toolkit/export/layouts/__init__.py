"""The ways in which models lay out their detections. Any file here may give some as `LAYOUTS`."""

import functools
import importlib
import pkgutil

from toolkit.export.layouts.layout import Layout
from toolkit.package.literals import HEADS, Head


@functools.cache
def every_layout() -> dict[Head, Layout]:
    modules = (importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    found = {layout.head: layout for module in modules for layout in getattr(module, "LAYOUTS", ())}
    return {head: found[head] for head in HEADS if head != "auto"}
