import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolkit.errors import BadInput
from toolkit.system.files import decode, has_mark, refuse_overwrite


@settings(derandomize=True, deadline=None)
@given(st.text("ab 1,\n\x1b€éß²✓🚀猫ко“", max_size=30), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_unicode_text_of_any_length_is_read_as_it_was_written(text, encoding):
    assert decode(text.encode(encoding)) == text


@pytest.mark.parametrize("text", ["€\n", "ÄÖÜ\n", "p99: 500µs “x”", "Größe;Anzahl\n1;2\n"])
def test_windows_text_is_read(text):
    assert decode(text.encode("cp1252")) == text


def test_the_guard_lets_only_wtks_own_files_be_replaced(tmp_path):
    def guard(name):
        refuse_overwrite(tmp_path / name, lambda path: has_mark(path, b"wtk"), "choose another name")

    (tmp_path / "own").write_text("wtk")
    (tmp_path / "theirs").write_text("notes")
    (tmp_path / "link").symlink_to(tmp_path / "own")
    (tmp_path / "dangling").symlink_to(tmp_path / "absent")
    (tmp_path / "folder").mkdir()
    guard("own")
    guard("absent")
    for name in ("theirs", "link", "dangling", "folder"):
        with pytest.raises(BadInput, match=f"{name} exists and wtk did not make it"):
            guard(name)
