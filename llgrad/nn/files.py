"""Writing a file so that a reader finds either the old contents or all of the new."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a temporary file, which takes the place of `path` unless the block raises."""
    path = Path(os.path.realpath(path))  # through a link, replace what it points to
    if path.exists() and not path.is_file():
        raise OSError(f"can't write {path}: it is not a regular file")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"can't write {path}: there is no folder {path.parent}")
    temporary = path.with_name(f".llgrad-{os.urandom(8).hex()}.partial")
    try:
        temporary.touch(exist_ok=False)
        mode = stat.S_IMODE((path if path.exists() else temporary).stat().st_mode)
        yield temporary
        with open(temporary, "rb+") as file:
            os.fsync(file.fileno())
        temporary.chmod(mode)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
