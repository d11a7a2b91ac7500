"""Compiles toolkit/runtime/gpu/copier.c at install. Without a compiler, wtk installs all the same."""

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


class CopierHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        if sys.platform != "linux":
            return
        source = Path(self.root, "toolkit/runtime/gpu/copier.c")
        name = f"copier-{zlib.crc32(source.read_bytes()):08x}.so"
        built = Path(self._scratch.name, name)
        try:
            compiler = shlex.split(os.environ.get("CC") or "cc")
            subprocess.run([*compiler, "-O2", "-shared", "-fPIC", source, "-o", built], check=True)
            built.stat()  # a $CC may exit 0 and write nothing
            if version == "editable":
                # By a rename, since a running program may have the old file mapped.
                shutil.copy(built, fresh := source.with_name(f"copier-{os.getpid()}.so"))
                fresh.replace(source.with_name(name))
                return
        except (OSError, ValueError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"wtk has no compiled copier, so uploads are slower: {error}")
            return
        build_data["force_include"][str(built)] = f"toolkit/runtime/gpu/{name}"
        build_data["pure_python"] = False
        # ctypes loads it, so it suits every Python.
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")

    def finalize(self, version: str, build_data: dict, artifact_path: str) -> None:
        self._scratch.cleanup()
