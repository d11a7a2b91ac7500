"""Whatever a hand does to a manifest or a report, the result is right or a message. Never a KeyError."""

import copy
import json
import logging
import shutil
from contextlib import suppress

import pytest

import toolkit
from tests.support import ROOT, wtk


def edits(content, path=()):
    """Each key dropped, and each value emptied or given another type. A list's first item stands for all."""
    inner = content.items() if isinstance(content, dict) else enumerate(content[:1])
    for key, value in inner:
        yield from ((path, key, new) for new in (..., None, 0, [], {}) if new != value)
        if isinstance(value, dict | list):
            yield from edits(value, (*path, key))


def edited(content, path, key, new):
    place = content = copy.deepcopy(content)
    for step in path:
        place = place[step]
    place.pop(key) if new is ... else place.__setitem__(key, new)
    return json.dumps(content)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["manifest.json", "report.json"])
def test_no_edit_ends_in_an_unexpected_error(tmp_path, name):
    folder = shutil.copytree(ROOT / "tests/formats/1/package", tmp_path / "package")
    content, unexpected = json.loads((folder / name).read_text()), []
    commands = [("triton", folder, "-o", tmp_path / "repository", "--backend", "ort")]
    commands += [("report", folder, "--baseline", ROOT / "tests/formats/1/package")] * (name == "report.json")
    for edit in edits(content):
        logging.getLogger("toolkit").handlers.clear()  # the last command's
        (folder / name).write_text(edited(content, *edit))
        try:
            with suppress(toolkit.WtkError), toolkit.load(folder, device="cpu", max_batch=1) as detector:
                detector(ROOT / "toolkit/samples/cat.jpg")
        except Exception as error:
            unexpected.append((edit, repr(error)[:80]))
        said = "".join(wtk(*command).stderr for command in commands)
        unexpected += [(edit, line[:80]) for line in said.splitlines() if "did not expect" in line]
    assert not unexpected, "\n".join(map(str, unexpected))
