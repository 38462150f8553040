"""Results overwrite their inputs exactly when nothing else can read them."""

import threading

import numpy as np

from llgrad import Tensor, stats

DATA = np.arange(400, dtype=np.float32).reshape(20, 20)


def block_of(t):
    return t.realize().uop.buffer.block


def test_an_update_reuses_its_buffer():
    t = Tensor(DATA)
    block = block_of(t)
    t += 1
    t[3] = 0
    t[5:9] = t[4:8] * 2
    assert block_of(t) is block
    expected = DATA + 1
    expected[3] = 0
    expected[5:9] = expected[4:8] * 2
    np.testing.assert_array_equal(t.numpy(), expected)


def test_a_pending_reader_keeps_the_old_value():
    t = Tensor(DATA)
    reader, block = t * 2, block_of(t)
    t += 1
    assert block_of(t) is not block
    np.testing.assert_array_equal(reader.numpy(), DATA * 2)


def test_a_kernel_that_reads_elsewhere_gets_a_new_buffer():
    t = Tensor(DATA)
    block = block_of(t)
    t -= t.T
    assert block_of(t) is not block
    np.testing.assert_array_equal(t.numpy(), DATA - DATA.T)


def test_an_old_value_is_stored_before_its_update():
    old = Tensor([1.0, 2, 3]) + 1
    new = old.scatter_reduce(0, Tensor([0, 2, 2]), Tensor([2.0, 3, 4]), "prod")
    assert (new / old).tolist() == [2, 1, 12]


def test_an_unread_write_does_not_pin_what_it_came_from():
    average = Tensor.zeros(20).contiguous().realize()
    used = []
    for _ in range(12):
        batch = Tensor(DATA)
        average.assign(average * 0.5 + batch.mean(0))
        batch.sum().realize()
        used.append(stats().bytes_in_use)
    assert len(set(used[2:])) == 1


def test_threads_realize_one_pending_update_once():
    for _ in range(10):
        t = Tensor(np.zeros(100_000, np.float32))
        t += 1
        results = []
        threads = [threading.Thread(target=lambda: results.append(t.numpy())) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert [(result == 1).all() for result in results] == [True] * 4


def test_a_borrower_writes_nothing_that_a_pending_value_reads():
    x = Tensor(DATA, device="CPU")
    pending = x + 1
    np.asarray(x)[:] = 0
    assert np.array_equal(pending.numpy(), DATA + 1)
