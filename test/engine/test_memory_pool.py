"""Reuse of freed blocks, and the host memory that they come from."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llgrad.engine.memory import SMALLEST_BLOCK, MemoryPool
from llgrad.llvm.memory import ALIGNMENT, HUGE_PAGE, allocate


class Block:
    def __init__(self, size):
        self.size = size
        self.owner = None


@given(st.integers(0, 1 << 41))
def test_block_fits_and_wastes_at_most_an_eighth(nbytes):
    size = MemoryPool(Block, 1 << 40).take(nbytes).size
    assert nbytes <= size <= max(SMALLEST_BLOCK, nbytes + nbytes // 8)


def test_block_freed_last_is_reused_first():
    pool = MemoryPool(Block, 1 << 20)
    first, second = pool.take(1000), pool.take(1000)
    assert (pool.in_use, pool.kept) == (2000, 0)
    pool.give(first, 1000)
    pool.give(second, 1000)
    assert (pool.in_use, pool.kept) == (0, 2048)
    assert pool.take(1010) is second
    assert pool.take(2000) is not first


def test_oldest_blocks_go_when_the_limit_is_passed():
    pool = MemoryPool(Block, 4096)
    references = []
    for nbytes in (1024, 2048, 512, 1536, 5000):
        block = pool.take(nbytes)
        references.append(weakref.ref(block))
        pool.give(block, nbytes)
    del block
    assert [reference().size for reference in references if reference()] == [2048, 512, 1536]
    pool.clear()
    assert pool.kept == 0
    assert not any(reference() for reference in references)


def test_kept_blocks_make_room_when_memory_runs_out():
    def scarce(size):
        if pool.kept + size > 4096:
            raise MemoryError
        return Block(size)

    pool = MemoryPool(scarce, 1 << 20)
    pool.give(pool.take(2048), 2048)
    assert pool.take(4096).size == 4096
    with pytest.raises(MemoryError):
        pool.take(8192)
    assert (pool.in_use, pool.kept) == (4096, 0)


def test_threads_never_share_a_block():
    pool = MemoryPool(Block, 4096)

    def churn(thread):
        for step in range(5000):
            nbytes = 256 << step % 4
            block = pool.take(nbytes)
            assert block.owner is None
            block.owner = thread
            assert block.size >= nbytes and block.owner == thread
            block.owner = None
            pool.give(block, nbytes)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(churn, range(8)))
    pool.clear()
    assert (pool.in_use, pool.kept) == (0, 0)


@pytest.mark.parametrize("nbytes", [0, 1, 4097, HUGE_PAGE // 2, HUGE_PAGE + 1, 3 * HUGE_PAGE - 1])
def test_host_block_is_aligned_and_outlived_by_its_views(nbytes):
    block = allocate(nbytes)
    view = block.bytes[:]
    assert block.address % ALIGNMENT == 0
    assert nbytes == 0 or view.ctypes.data == block.address
    del block
    view[:] = 1
    assert view.sum() == nbytes


def test_impossible_host_sizes_are_refused():
    with pytest.raises(MemoryError, match="can't allocate"):
        allocate(1 << 70)
    with pytest.raises(ValueError, match="negative"):
        allocate(-1)
