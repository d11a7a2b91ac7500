"""One backend for each of a package's input sizes, loaded, prepared and closed together."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from toolkit.package.manifest import Manifest, Variant
from toolkit.runtime.backends.interface import Backend
from toolkit.runtime.gpu.workspace import Workspace
from toolkit.system.progress import Progress, prefixed, silent


class Backends:
    def __init__(
        self, manifest: Manifest, open_one: Callable[[Variant], Backend], mark: Callable[[str], None] = silent
    ) -> None:
        """`mark` ends each input size's load phase, or the next one would book it to imports."""
        self._manifest, self._parts = manifest, list[Backend]()
        with ExitStack() as opened:
            for variant in manifest.variants:
                self._parts.append(part := open_one(variant))
                opened.callback(part.close)
                mark("load")
            self._closing = opened.pop_all()

    def at(self, variant: int) -> Backend:
        """What runs the input size of this index."""
        return self._parts[variant]

    def prepare(self, batches: Sequence[int], progress: Progress) -> None:
        for variant, part in zip(self._manifest.variants, self._parts, strict=True):
            part.prepare(batches, prefixed(progress, variant.name) if len(self._parts) > 1 else progress)

    def twin(self, gpu: int) -> "Backends":
        """The same on another stream, not yet prepared."""
        workspace, parts = Workspace(gpu), iter(self._parts)
        return Backends(self._manifest, lambda _: next(parts).twin(workspace))

    @property
    def resizes(self) -> bool:
        return all(part.resizes for part in self._parts)

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for part in self._parts for note in part.notes))

    def cpu_operators(self) -> dict[str, int]:
        return dict(sum((Counter(part.cpu_operators()) for part in self._parts), Counter()))

    def close(self) -> None:
        self._closing.close()
