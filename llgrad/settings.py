"""The settings, read once from the LLGRAD_* environment variables."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

__all__ = ["MAX_THREADS", "Settings", "settings"]

# Past this, a thread count is a typing mistake, and the workers' stacks would exhaust memory.
MAX_THREADS = 1024


@dataclass(frozen=True)
class Settings:
    """One field for each variable. A variable that is empty counts as unset."""

    device: str = "CPU"  # LLGRAD_DEVICE: where new tensors live
    num_threads: int | None = None  # LLGRAD_NUM_THREADS: else OMP_NUM_THREADS, or all cores
    cache_dir: Path | None = None  # LLGRAD_CACHE_DIR: unset uses the user's cache folder
    cpu: str | None = None  # LLGRAD_CPU: unset compiles for the host
    debug: int = 0  # LLGRAD_DEBUG: higher prints more
    disable_jit: bool = False  # LLGRAD_DISABLE_JIT: 1 runs every jitted function as plain Python
    raise_faults: bool = False  # LLGRAD_RAISE_FAULTS: 1 raises the compiler's own errors

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> "Settings":
        """Read the settings, or raise ValueError naming the variable that is wrong."""
        folder = environment.get("LLGRAD_CACHE_DIR", "")
        return cls(
            device=environment.get("LLGRAD_DEVICE", "").strip().upper() or cls.device,
            num_threads=_whole_number(environment, "LLGRAD_NUM_THREADS", 1, MAX_THREADS)
            or _openmp_threads(environment),
            # Absolute, so that a later chdir doesn't move the cache.
            cache_dir=Path(os.path.expanduser(folder)).absolute() if folder.strip() else None,
            cpu=environment.get("LLGRAD_CPU", "").strip().lower() or None,
            debug=_whole_number(environment, "LLGRAD_DEBUG", 0, 9) or cls.debug,
            disable_jit=bool(_whole_number(environment, "LLGRAD_DISABLE_JIT", 0, 1)),
            raise_faults=bool(_whole_number(environment, "LLGRAD_RAISE_FAULTS", 0, 1)),
        )


def _whole_number(environment: Mapping[str, str], name: str, low: int, high: int) -> int | None:
    text = environment.get(name, "").strip()
    if not text:
        return None
    with contextlib.suppress(ValueError):
        if low <= (number := int(text)) <= high:
            return number
    raise ValueError(f"{name} must be a whole number from {low} to {high}, not {text!r}")


def _openmp_threads(environment: Mapping[str, str]) -> int | None:
    """How Dask, joblib and batch systems share cores among processes. It isn't ours to refuse."""
    outermost = environment.get("OMP_NUM_THREADS", "").partition(",")[0]
    with contextlib.suppress(ValueError):
        if (count := int(outermost)) > 0:
            return min(count, os.cpu_count() or 1, MAX_THREADS)
    return None


settings = Settings.from_environment(os.environ)
