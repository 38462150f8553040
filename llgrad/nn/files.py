"""Writing a file so that a reader finds either the old contents or all of the new.

Each write has a folder for its temporary files, and beside it a lock file that it keeps open.
The system drops the lock when the process ends, which tells a later write what to clear away.
"""

import contextlib
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a temporary file, which takes the place of `path` unless the block raises."""
    path = Path(os.path.realpath(path))  # through a link, replace what it points to
    if path.exists() and not path.is_file():
        raise OSError(f"can't write {path}: it is not a regular file")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"can't write {path}: there is no folder {path.parent}")
    for lock in path.parent.glob(f".llgrad-{'[0-9a-f]' * 16}.partial"):
        _remove_if_abandoned(lock)
    with _workspace(path.parent) as folder:
        temporary = folder / "contents"
        temporary.touch()
        mode = stat.S_IMODE((path if path.exists() else temporary).stat().st_mode)
        yield temporary
        with open(temporary, "rb+") as file:
            os.fsync(file.fileno())
        temporary.chmod(mode)
        os.replace(temporary, path)


@contextlib.contextmanager
def _workspace(parent: Path) -> Iterator[Path]:
    while True:
        lock = parent / f".llgrad-{os.urandom(8).hex()}.partial"
        try:
            with open(lock, "xb") as file:
                with contextlib.suppress(OSError):  # with no locks, nothing counts as abandoned
                    _lock(file, wait=True)
                if lock.exists():  # or else another write found it before it was locked
                    _folder(lock).mkdir()
                    yield _folder(lock)
                    return
        finally:
            shutil.rmtree(_folder(lock), ignore_errors=True)
            lock.unlink(missing_ok=True)


def _remove_if_abandoned(lock: Path) -> None:
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            lock.unlink()  # refused while another has it open
            shutil.rmtree(_folder(lock))
        else:
            with open(lock, "rb+") as file:
                _lock(file, wait=False)
                shutil.rmtree(_folder(lock), ignore_errors=True)
                lock.unlink()


def _folder(lock: Path) -> Path:
    return lock.with_suffix(".files")


def _lock(file: BinaryIO, wait: bool) -> None:
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
