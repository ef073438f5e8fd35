"""A replaced file keeps its permissions and is synced; the temporary files of killed writers are removed."""

import os
import stat
import sys

import pytest

from itnet.runtime.atomic import replace_atomically

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX modes and locks")


def write_text(path, text):
    with replace_atomically(path) as temporary:
        temporary.write_text(text)
    return temporary


def test_replacement_keeps_the_mode_and_is_synced(tmp_path, monkeypatch):
    synced_inodes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced_inodes.append(os.fstat(descriptor).st_ino))
    (path := tmp_path / "out.csv").touch()
    path.chmod(0o640)
    write_text(path, "new")
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert synced_inodes == [path.stat().st_ino, tmp_path.stat().st_ino]


def test_abandoned_temporary_files_are_removed(tmp_path):
    abandoned = [write_text(tmp_path / name, "") for name in ("out.csv", "old.csv", "recent.csv")]
    for path in abandoned:
        path.write_text("partial")
    os.utime(abandoned[1], (0, 0))
    write_text(tmp_path / "out.csv", "new")
    assert [path.exists() for path in abandoned] == [False, False, True]


def test_temporary_file_of_a_running_writer_is_kept(tmp_path):
    with replace_atomically(path := tmp_path / "out.csv") as temporary:
        temporary.write_text("first")
        os.utime(temporary, (0, 0))
        write_text(path, "second")
    assert path.read_text() == "first"
    assert os.listdir(tmp_path) == ["out.csv"]
