"""Compiles the C files in toolkit/runtime/gpu at install. Without a compiler, wtk installs all the same."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zlib
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDER = "toolkit/runtime/gpu"


class CompileHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        if sys.platform != "linux":
            return
        try:
            for source in Path(self.root, FOLDER).glob("*.c"):
                built = self._compile(source)
                if version == "editable":
                    # By a rename, since a running program may have the old file mapped.
                    shutil.copy(built, fresh := source.with_name(f"{source.stem}-{os.getpid()}.so"))
                    fresh.replace(source.with_name(built.name))
                else:
                    build_data["force_include"][str(built)] = f"{FOLDER}/{built.name}"
        except (OSError, ValueError, subprocess.CalledProcessError) as error:
            self.app.display_warning(
                f"wtk's C code is not compiled, so uploads and decoding are slower: {error}"
            )
        if not build_data["force_include"] or version == "editable":
            return
        build_data["pure_python"] = False
        # ctypes loads it, so it suits every Python.
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")

    def _compile(self, source: Path) -> Path:
        built = Path(self._scratch.name, f"{source.stem}-{zlib.crc32(source.read_bytes()):08x}.so")
        compiler = shlex.split(os.environ.get("CC") or "cc")
        subprocess.run([*compiler, "-O2", "-shared", "-fPIC", source, "-o", built], check=True)
        built.stat()  # a $CC may exit 0 and write nothing
        return built

    def finalize(self, version: str, build_data: dict, artifact_path: str) -> None:
        self._scratch.cleanup()
