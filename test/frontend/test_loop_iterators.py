"""Generators behind `enumerate`, `zip`, `yield from` and `itertools`, in compiled loops."""

import itertools

import numpy as np
import pytest

from test.frontend.both_ways import agrees, data
from test.frontend.loop_programs import Programs

program = Programs()


def positives(a, log):
    for x in a:
        if x > 0:
            log[0] += 1
            yield x
    return log[0]


def nested(a, log):
    count = yield from positives(a, log)
    yield count / 2
    yield from a[::-1]


@program(data(40), np.zeros(1))
def enumerated_and_zipped(a, log):
    total = 0.0
    for k, x in enumerate(positives(a, log), 3):
        total = total / 2 + k * x
    for k, x, y in zip(range(9), positives(a, log), a):
        total = total / 2 + k * x - y
    for x, y in zip(positives(a, log), a[:10]):
        total = total / 2 + x * y
    return total + sum(k * x for k, x in enumerate(positives(a, log)))


@program(data(40), np.zeros(1))
def yielded_from(a, log):
    total = 0.0
    for k, x in enumerate(nested(a, log)):
        if x < -6 and k > 30:
            break
        total = total / 2 + x
    return total, list(nested(a, log))


@program(data(40), np.zeros(1))
def mapped_and_filtered(a, log):
    total = max(map(lambda x, y: x * y, a, a[1:])) + sum(filter(lambda x: x < 1, a))
    for x, y in itertools.pairwise(itertools.chain(a, (1.0,), positives(a, log))):
        total = total / 2 + x * y
    for x in itertools.islice(positives(a, log), 9):
        total = total / 2 + x
    return total, list(itertools.accumulate(a))


@program(data(12), data(11, 2))
def pairs_of_items(a, points):
    total = 0.0
    for x, y in itertools.combinations(a, 2):
        a[3] += 1
        total = total / 2 + x - y
    for i, j in itertools.combinations(range(len(points)), 2):
        total += points[i] @ points[j] * i
    return total


@program(data(30))
def zipped_lists(a):
    items = [x for x in a if x > 0]
    return [x * y for x, y in zip(items, a)]


test_a_program_compiles_as_a_whole = program.test()


def used_twice(a):
    items, total = enumerate(positives(a, np.zeros(1))), 0
    for _ in range(20):
        for k, x in items:
            total += k * x
            if x > 4:
                break
    return total, next(items, None)


def left_early(a):
    log = np.zeros(1)
    return any(x > 4 for x in nested(a, log)), any(map(lambda x: x > 4, nested(a, log))), log  # noqa: C417


@pytest.mark.parametrize("function", [used_twice, left_early, lambda a: tuple(map(float, a))])
def test_what_is_left_of_an_iterator(function):
    agrees(function, data(70), calls=1)
