"""The memory, cores and caches of a container, from made-up files of the system."""

import os

import pytest

from llgrad.system.linux import Linux

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX paths")

MB = 1 << 20
UNLIMITED = 9223372036854771712  # as version 1 writes it
V1 = "memory.limit_in_bytes"
DOCKER = "40 36 0:36 /docker/a /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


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
    write(tmp_path, {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts})
    write(tmp_path / "sys/fs/cgroup", files)
    assert Linux(tmp_path).memory == (limit * MB if limit else Linux(tmp_path / "bare").memory)


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/", {"cpu.max": "100000 0"}, 8),
        ("0::/", {"cpu.max": "nonsense"}, 8),
        ("0::/a/b:c", {"a/cpu.max": "400000 100000", "a/b:c/cpu.max": "200000 100000"}, 2),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "max 100000"}, 4),
        ("0::/not/mounted", {"cpu.max": "200000 100000"}, 2),
        ("3:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": 150, "cpu/a/cpu.cfs_period_us": 100}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 8),
        ("4:cpuset:/a", {"cpu/a/cpu.cfs_quota_us": 100, "cpu/a/cpu.cfs_period_us": 100}, 8),
    ],
)
def test_cores_follow_affinity_and_quota(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    write(tmp_path, {"proc/self/cgroup": groups})
    write(tmp_path / "sys/fs/cgroup", files)
    assert Linux(tmp_path).cores == cores


def test_cache_sizes(tmp_path):
    assert Linux(tmp_path).cache_sizes() == (0, 0, 0, 0)
    caches = [("Data", 1, "48K"), ("Instruction", 1, "32K"), ("Unified", 2, "2048K")]
    for index, (kind, level, size) in enumerate(caches):
        files = {"type": kind, "level": level, "size": size, "coherency_line_size": 64}
        write(tmp_path / f"sys/devices/system/cpu/cpu0/cache/index{index}", files)
    assert Linux(tmp_path).cache_sizes() == (64, 48 << 10, 2 << 20, 0)
