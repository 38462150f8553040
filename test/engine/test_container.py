"""The memory of a container, from made-up files of the system."""

import numpy as np
import pytest

from llgrad.engine.container import usable_memory
from llgrad.engine.memory import MemoryPool
from llgrad.llvm import device, memory

MB = 1 << 20
UNLIMITED = 9223372036854771712  # as version 1 writes it
V1 = "memory.limit_in_bytes"
DOCKER = "40 36 0:36 /docker/a /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory"


@pytest.mark.parametrize(
    ("groups", "mounts", "files", "limit"),
    [
        ("", "", {}, None),
        ("0::/", "", {"memory.max": "max"}, None),
        ("0::/", "", {"memory.max": 300 * MB}, 300),
        ("0::/", "", {"memory.max": 1 << 60}, None),
        ("0::/a/b", "", {"a/memory.max": 200 * MB, "a/b/memory.max": "max"}, 200),
        ("0::/a/b:c", "", {"a/memory.max": 200 * MB, "a/b:c/memory.max": 100 * MB}, 100),
        ("0::/a", "", {"b/memory.max": 100 * MB}, None),
        ("0::/not/mounted", "", {"memory.max": 300 * MB}, 300),
        ("4:memory:/", "", {f"memory/{V1}": UNLIMITED}, None),
        (
            "4:memory:/a/b\n0::/",
            "",
            {f"memory/a/{V1}": 200 * MB, f"memory/a/b/{V1}": UNLIMITED},
            200,
        ),
        ("4:cpu:/a\n3:memory:/", "", {f"memory/a/{V1}": 200 * MB}, None),
        (
            "4:memory:/",
            "",
            {"memory/memory.stat": f"rss 1\nhierarchical_memory_limit {MB}\nx 2"},
            1,
        ),
        ("4:memory:/docker/a", DOCKER, {f"memory/{V1}": 300 * MB}, 300),
        ("4:memory:/docker/a/job", DOCKER, {f"memory/{V1}": 300 * MB, f"memory/job/{V1}": MB}, 1),
    ],
)
def test_the_least_limit_holds(tmp_path, groups, mounts, files, limit):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_memory(tmp_path) == (limit * MB if limit else usable_memory(tmp_path / "bare"))


def test_the_cpu_keeps_within_the_limit(monkeypatch):
    for module in (device, memory):
        monkeypatch.setattr(module, "usable_memory", lambda: 80 * MB + 1)
    pool = device.Cpu().pool
    for nbytes in range(MB, 9 * MB, MB):
        pool.give(pool.take(nbytes), nbytes)
    assert 0 < pool.kept <= 10 * MB
    pool.give(pool.take(80 * MB + 1), 80 * MB + 1)
    with pytest.raises(MemoryError, match="container has 83,886,081"):
        pool.take(80 * MB + 2)


def test_kept_blocks_give_way_as_memory_fills():
    pool = MemoryPool(np.empty, limit=4096, capacity=32768)
    for block in [pool.take(1024) for _ in range(4)]:
        pool.give(block, 1024)
    kept = []
    for nbytes in (16384, 12288, 4096):
        pool.take(nbytes)
        kept.append(pool.kept)
    assert kept == [4096, 2048, 0]
