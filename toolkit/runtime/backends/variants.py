"""One backend for each of a package's input sizes, loaded, prepared and closed together."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from toolkit.package.folder import Package
from toolkit.package.sizes import format_sizes
from toolkit.runtime.backends.interface import Backend, Batch, Outputs
from toolkit.system.progress import Progress, prefixed


def open_each(
    package: Package, open_one: Callable[[Package], Backend], mark: Callable[[str], None]
) -> Backend:
    """`mark` ends each size's load phase, or the next size would book it to imports."""
    return Variants(package, open_one, mark) if package.manifest.variants else open_one(package)


class Variants(Backend):
    """Where no size is chosen by `at`, it runs the first."""

    def __init__(
        self, package: Package, open_one: Callable[[Package], Backend], mark: Callable[[str], None]
    ) -> None:
        super().__init__()
        self._names, self._parts = [format_sizes([size]) for size in package.manifest.sizes], list[Backend]()
        with ExitStack() as opened:
            for each in package.split():
                self._parts.append(part := open_one(each))
                opened.callback(part.close)
                mark("load")
            self._closing = opened.pop_all()
        self._gather_notes()

    def at(self, variant: int) -> Backend:
        return self._parts[variant]

    def prepare(self, sizes: Sequence[int], progress: Progress) -> None:
        for name, part in zip(self._names, self._parts, strict=True):
            part.prepare(sizes, prefixed(progress, name))
        self.resizes = all(part.resizes for part in self._parts)
        self._gather_notes()

    def _gather_notes(self) -> None:
        self.notes = list(
            dict.fromkeys([*self.notes, *(note for part in self._parts for note in part.notes)])
        )

    def run(self, batch: Batch) -> Outputs:
        return self._parts[0].run(batch)

    def device_ms(self, size: int) -> float | None:
        return self._parts[0].device_ms(size)

    def cpu_operators(self) -> dict[str, int]:
        return dict(sum((Counter(part.cpu_operators()) for part in self._parts), Counter()))

    def close(self) -> None:
        self._closing.close()
