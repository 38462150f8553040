"""Settings shared by every test: Hypothesis's profile and a private disk cache."""

import os
import tempfile

from hypothesis import HealthCheck, settings

# Most examples compile a kernel, so this trades coverage against the length of `make test`.
EXAMPLES = 25

in_ci = bool(os.environ.get("CI"))
settings.register_profile(
    "llgrad",
    max_examples=EXAMPLES,
    deadline=None,
    derandomize=in_ci,
    print_blob=True,
    suppress_health_check=[HealthCheck.too_slow],
    **({"database": None} if in_ci else {}),
)
settings.load_profile("llgrad")


def pytest_configure(config):
    # Set before collection imports llgrad, and inherited by the processes that tests start.
    cache = tempfile.TemporaryDirectory(prefix="llgrad-test-", ignore_cleanup_errors=True)
    config.add_cleanup(cache.cleanup)
    os.environ["LLGRAD_CACHE_DIR"] = cache.name
