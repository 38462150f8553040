"""List the devices that llgrad can use."""

import itertools

from llgrad.engine.device import BACKENDS, Device


def run() -> int:
    for backend in BACKENDS:
        for number in itertools.count():
            name = f"{backend}:{number}" if number else backend
            try:
                print(f"{name:<10}{Device[name].description}")
            except ValueError:
                if not number:
                    raise
                break  # there are no more
            except RuntimeError as error:
                print(f"{name:<10}unavailable: {error}")
                break
    return 0
