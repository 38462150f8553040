"""Compiled code on disk, shared between a user's processes. Any failure is just a miss.

An entry is a file named for the hash of its key and of llgrad's source. It holds a checksum
and then the data. Entries are spread over shards, each with its part of the bound, so that a
store only has to look at one small folder.
"""

import contextlib
import hashlib
import os
import sys
import time
from functools import cache, lru_cache
from pathlib import Path

from llgrad import lazy
from llgrad.settings import settings

__all__ = ["entries", "folder", "load", "location", "store"]

folder: Path | None = settings.cache_dir  # None means the user's cache folder

MAX_BYTES = 256 << 20  # tens of thousands of kernels
SHARDS = 64  # more make a store faster, and the largest entry that fits smaller
SMALLEST_FILE = 4096  # what a file takes on disk, however short it is

_SOURCE_ROOT = str(Path(__file__).parent.parent)
_IMPORTED_AT = time.time_ns()
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_BINARY = getattr(os, "O_BINARY", 0)


def load(key: str, maker: str = "") -> bytes | None:
    """What was stored under `key` by this version of llgrad, if it is still there and whole.

    `maker` names a subpackage, if only its code turns the key into the data. The version is then a
    hash of that subpackage alone, which is quicker to take.
    """
    try:
        path = _path(key, maker)
        with open(path, "rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum, data = file.read(_CHECKSUM_BYTES), file.read(MAX_BYTES // SHARDS)
    except OSError:
        return None
    if checksum != _checksum(path, data):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # eviction goes by this time
    return data


def store(key: str, data: bytes, maker: str = "") -> None:
    """Keep `data` under `key`, if the folder can be written."""
    if _CHECKSUM_BYTES + len(data) > MAX_BYTES // SHARDS:
        return
    with contextlib.suppress(OSError):
        path = _path(key, maker)
        _check_imports(len(sys.modules))
        for level in reversed(path.parents[:3]):
            level.mkdir(mode=0o700, parents=True, exist_ok=True)
        _write_atomically(path, _checksum(path, data) + data)
        _evict(path.parent)


def location() -> Path:
    """The folder of the shards."""
    return Path(folder or _default_folder(), "compiled")


def entries() -> list[Path]:
    """The file of each entry, from any version of llgrad."""
    return list(location().glob("??/*.llgrad"))


def _path(key: str, maker: str = "") -> Path:
    digest = hashlib.sha256(_fingerprint(maker) + key.encode(errors="surrogatepass")).digest()
    shard = f"{digest[0] % SHARDS:02x}"
    return location() / shard / f"{digest.hex()}.llgrad"


@cache
def _default_folder() -> Path:
    return Path(lazy.load("platformdirs").user_cache_path("llgrad", appauthor=False))


def _checksum(path: Path, data: bytes) -> bytes:
    # It covers the name too, so that an entry is no good under another key.
    return hashlib.sha256(path.name.encode() + data).digest()


def _is_private(status: os.stat_result) -> bool:
    """Whether only this user can have written a file. Its contents will run as code."""
    return os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _write_atomically(path: Path, contents: bytes) -> None:
    # If the process is killed, the temporary file ages and is evicted like any entry.
    temporary = path.with_stem(f"partial-{os.urandom(8).hex()}")
    descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY, 0o600)
    try:
        with open(descriptor, "wb") as file:
            file.write(contents)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def _evict(shard: Path) -> None:
    """Delete the least recently used entries that don't fit in the shard's part of the bound."""
    found = []
    for entry in list(os.scandir(shard)):
        if entry.name.endswith(".llgrad"):
            with contextlib.suppress(OSError):  # another process deleted it first
                status = entry.stat()
                found.append((status.st_mtime_ns, status.st_size, entry.path))
    total = 0
    for _, size, path in sorted(found, reverse=True):
        total += max(size, SMALLEST_FILE)
        if total > MAX_BYTES // SHARDS:
            Path(path).unlink(missing_ok=True)


@cache
def _fingerprint(package: str) -> bytes:
    """A hash of the contents of the source files, since an edit can keep a file's size and time."""
    digest = hashlib.sha256()
    for path in _unedited_sources(package):
        with open(path, "rb", buffering=0) as file:
            contents = file.read()
        digest.update(os.fsencode(f"{path.removeprefix(_SOURCE_ROOT)} {len(contents)} "))
        digest.update(contents)
    return digest.digest()


@lru_cache(maxsize=1)
def _check_imports(modules: int) -> None:
    """Raise OSError if the source has changed. This runs again after each new import.

    A module that was imported since the fingerprint was taken may be newer than it.
    """
    _unedited_sources()


def _unedited_sources(package: str = "") -> list[str]:
    """A subpackage's source files, or all. Raises OSError if they may not be the code that runs."""
    paths: list[str] = []
    for parent, folders, names in os.walk(os.path.join(_SOURCE_ROOT, package)):
        folders[:] = [name for name in folders if name != "__pycache__"]
        paths += [os.path.join(parent, name) for name in names if name.endswith((".py", ".ll"))]
    if not any(path.endswith(".py") for path in paths):
        raise OSError("llgrad's source is not on disk")
    if any(_IMPORTED_AT <= os.stat(path).st_mtime_ns <= time.time_ns() for path in paths):
        raise OSError("llgrad's source changed after it was imported")
    return sorted(paths)
