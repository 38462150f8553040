"""Show or clear the disk cache of compiled kernels, tuned plans and rooflines."""

import argparse
import contextlib


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action", nargs="?", choices=["show", "clear"], default="show", help="default: show"
    )
    parser.epilog = "LLGRAD_CACHE_DIR moves the cache. Clearing it is always safe."


def run(action: str) -> int:
    from llgrad.engine import disk_cache

    count = nbytes = 0
    for path in disk_cache.entries():
        with contextlib.suppress(FileNotFoundError):  # another process has evicted it
            nbytes += path.stat().st_size
            count += 1
            if action == "clear":
                path.unlink()
    amount = f"{count:,} {'entry' if count == 1 else 'entries'}, {nbytes / 2**20:.1f} MiB"
    if action == "clear":
        print(f"{disk_cache.location()}: removed {amount}")
    else:
        print(f"{disk_cache.location()}: {amount} of at most {disk_cache.MAX_BYTES >> 20} MiB")
    return 0
