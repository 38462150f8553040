"""The cache on disk: whatever goes wrong with it is a miss."""

import errno
import os
import subprocess
import sys
import time

import pytest

from llgrad.engine import disk_cache


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    """An empty cache, and a one-file package that stands for llgrad's source."""
    file = tmp_path / "package" / "module.py"
    file.parent.mkdir()
    file.write_text("version = 1")
    os.utime(file, (1, 1))
    monkeypatch.setattr(disk_cache, "folder", tmp_path / "missing" / "caché dir")
    monkeypatch.setattr(disk_cache, "_SOURCE_ROOT", str(file.parent))
    disk_cache._fingerprint.cache_clear()
    yield file
    disk_cache._fingerprint.cache_clear()


def entries():
    return [path for path in disk_cache.folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize("key", ["", "../key\0", "\udc80"])
@pytest.mark.parametrize("data", [b"", b"\r\n\0code"])
def test_round_trip_through_a_missing_folder(key, data):
    assert disk_cache.load(key) is None
    disk_cache.store(key, data)
    assert disk_cache.load(key) == data
    assert disk_cache.load("other") is None


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:10], lambda b: b[:-1], lambda b: b + b"x", lambda b: b[::-1]],
)
def test_damaged_entry_is_a_miss_and_is_replaced(damage):
    disk_cache.store("key", b"code")
    (path,) = entries()
    path.write_bytes(damage(path.read_bytes()))
    assert disk_cache.load("key") is None
    disk_cache.store("key", b"code")
    assert disk_cache.load("key") == b"code"


@pytest.mark.skipif(os.name != "posix", reason="needs permission bits")
def test_entry_that_others_can_write_is_a_miss():
    disk_cache.store("key", b"code")
    entries()[0].chmod(0o666)
    assert disk_cache.load("key") is None


def test_read_only_cache_still_serves(monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EROFS, "read-only file system")

    disk_cache.store("old", b"code")
    with monkeypatch.context() as patch:  # permission bits don't stop root
        for name in ("open", "mkdir", "utime", "replace"):
            patch.setattr(os, name, refuse)
        disk_cache.store("new", b"code")
        assert (disk_cache.load("old"), disk_cache.load("new")) == (b"code", None)


def test_failed_write_leaves_no_file(monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOSPC, "no space left")

    monkeypatch.setattr(os, "replace", refuse)
    disk_cache.store("key", b"code")
    assert entries() == []


def test_folder_that_is_a_file(source, monkeypatch):
    monkeypatch.setattr(disk_cache, "folder", source)
    disk_cache.store("key", b"code")
    assert disk_cache.load("key") is None
    assert source.read_text() == "version = 1"


def test_another_version_misses_even_with_the_same_size_and_time(source):
    disk_cache.store("key", b"code")
    source.write_text("version = 2")
    os.utime(source, (1, 1))
    disk_cache._fingerprint.cache_clear()
    assert disk_cache.load("key") is None


def test_an_entry_depends_only_on_the_source_of_its_maker(source):
    part = source.parent / "part" / "module.py"
    part.parent.mkdir()

    def edit(file, text):
        file.write_text(text)
        os.utime(file, (1, 1))
        disk_cache._fingerprint.cache_clear()

    edit(part, "version = 1")
    disk_cache.store("key", b"code", maker="part")
    edit(source, "version = 2")
    assert disk_cache.load("key", maker="part") == b"code"
    edit(part, "version = 2")
    assert disk_cache.load("key", maker="part") is None


def test_nothing_is_stored_once_edited_source_may_have_been_imported(source, monkeypatch):
    assert disk_cache.load("key") is None
    os.utime(source, ns=(time.time_ns(),) * 2)
    monkeypatch.setitem(sys.modules, "imported_since_the_edit", sys)
    disk_cache.store("key", b"code")
    assert entries() == []


def test_least_recently_used_entry_is_evicted(monkeypatch):
    monkeypatch.setattr(disk_cache, "SHARDS", 1)
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 3 * disk_cache.SMALLEST_FILE)
    for moment, key in enumerate("abc"):
        disk_cache.store(key, b"code")
        os.utime(disk_cache._path(key), (moment, moment))
    disk_cache.load("a")
    disk_cache.store("d", b"code")
    disk_cache.store("e", bytes(disk_cache.MAX_BYTES))
    assert [key for key in "abcde" if disk_cache.load(key)] == ["a", "c", "d"]


WRITER = """
import sys
from llgrad.engine import disk_cache
disk_cache.folder, disk_cache._SOURCE_ROOT = sys.argv[1:]
print(flush=True)
sys.stdin.read()
for step in range(200):
    key = str(step % 5)
    disk_cache.store(key, key.encode() * 20000)
    found = disk_cache.load(key)
    # Windows won't open a file while it is being replaced.
    assert found == key.encode() * 20000 or (found is None and sys.platform == "win32")
"""


def test_four_processes_write_the_same_entries(source):
    command = [sys.executable, "-c", WRITER, disk_cache.folder, source.parent]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen(command, **pipes) for _ in range(4)]
    for writer in writers:
        writer.stdout.readline()
        writer.stdout.close()
    for writer in writers:  # all start together
        writer.stdin.close()
    assert [writer.wait(60) for writer in writers] == [0] * 4
    assert len(entries()) == 5
    assert disk_cache.load("3") == b"3" * 20000
