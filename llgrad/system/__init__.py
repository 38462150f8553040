"""What llgrad needs of the operating system. `system` is the one that this process runs on."""

import sys

from llgrad.system.base import CacheSizes, System

__all__ = ["CacheSizes", "System", "system"]

if sys.platform == "win32":
    from llgrad.system.windows import Windows as _Host
elif sys.platform == "darwin":
    from llgrad.system.macos import MacOS as _Host
else:
    from llgrad.system.linux import Linux as _Host  # elsewhere, its files are merely missing

system: System = _Host()
