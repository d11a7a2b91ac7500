from tests.support import python
from toolkit.system.files import write_atomic
from toolkit.system.scratch import scratch_folder

HOLDER = """
import sys, time
from pathlib import Path
from toolkit.system.files import replacing
from toolkit.system.scratch import scratch_folder
with scratch_folder(Path(sys.argv[1])) as folder, replacing(Path(sys.argv[1], "results.json")):
    (folder / "pool.npy").touch()
    print("held", flush=True)
    time.sleep(60)
"""


def test_what_a_kill_leaves_is_removed_and_what_is_in_use_is_not(tmp_path):
    (tmp_path / "notes.tmp").write_text("mine")
    holder = python("-c", HOLDER, tmp_path)
    try:
        assert holder.stdout.readline() == "held\n"
        with scratch_folder(tmp_path):
            assert len(list(tmp_path.iterdir())) == 4
    finally:
        holder.kill()
        holder.communicate()
    write_atomic(tmp_path / "results.json", b"[]")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes.tmp", "results.json"]
