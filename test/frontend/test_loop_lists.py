"""Lists and deques in compiled loops."""

import bisect
import collections
import heapq

import numpy as np

from test.frontend.both_ways import agrees, data
from test.frontend.loop_programs import Programs, integers

program = Programs()


@program(np.array([1.0, 0.0]))
def adaptive_steps(y):
    t, dt, times, path = 0, 0.1, [0], [y]
    while t < 3:
        slope = np.array([y[1], -y[0]])
        if dt * np.abs(slope).max() > 0.09:
            dt /= 2
            continue
        y, t, dt = y + dt * slope, t + dt, dt * 1.3
        times.append(t)
        path.append(y)
    return times, np.array(times), np.array(path)


@program(data(20, 2))
def a_list_of_arrays_is_returned(a):
    return [a[i] * i for i in range(20)]


@program(integers(30, 2, high=30))
def stacks_and_queues(graph):
    seen, stack, order = [False] * len(graph), [0], []
    while stack:
        if not seen[node := stack.pop()]:
            seen[node] = True
            order.append(node)
            stack.extend((graph[node, 0], graph[node, 1]))
    depth, queue = np.full(30, -1), collections.deque([(0, 0)])
    while len(queue) > 0:
        node, level = queue.popleft()
        if depth[node] < 0:
            depth[node] = level
            for other in graph[node]:
                queue.append((int(other), level + 1))
    return order, depth, seen


@program(200)
def a_list_that_its_own_loop_reads(n):
    primes = [2]
    for k in range(3, n):
        for p in primes:
            if k % p == 0:
                break
        else:
            primes.append(k)
    return primes, primes[-1]


@program(integers(30, 2, high=30))
def lists_that_take_turns(graph):
    frontier, seen, sizes = [0], np.zeros(30, bool), []
    while frontier:
        following = []
        for node in frontier:
            for other in graph[node]:
                if not seen[other]:
                    seen[other] = True
                    following.append(int(other))
        frontier = following
        sizes.append(len(frontier))
    return sizes


@program(make=lambda: (["start"], data(30)))
def a_list_from_outside(history, a):
    for x in a:
        if x > 0:
            history.append(x * 2)
    history.append(None)


@program(integers(25, high=9), integers(25, high=9, seed=1))
def heaps_and_list_methods(a, b):
    heap, out = [], []
    for x, y in zip(a, b):
        heapq.heappush(heap, (x, float(y)))
        if y > 5:
            out += [heapq.heappop(heap)[0]]
            out.insert(bisect.bisect_left(out, y), x)
    out.reverse()
    return heap, out[::-2], sum(out[-3:])


@program(integers(40, high=4), integers(30, high=4, seed=1))
def table_of_lists(a, b):
    table = [[0] * (len(b) + 1) for _ in range(len(a) + 1)]
    for i in range(1, len(a) + 1):
        row = table[i]
        for j in range(1, len(row)):
            is_same = a[i - 1] == b[j - 1]
            row[j] = table[i - 1][j - 1] + 1 if is_same else max(table[i - 1][j], row[j - 1])
    return table[-1][-1], table


@program(integers(60, high=20))
def rows_that_are_shared_swapped_and_ragged(places):
    shared, groups = [[0.5] * 3] * 20, [[n] * (n % 3) for n in range(20)]
    few = [[0] * 20 for _ in range(2)]
    for step, at in enumerate(places):
        shared[at][step % 3] += 1
        groups[at].append(step)
        groups[0], groups[at] = groups[at], groups[0]
        few[step % 2][at] += len(groups[0])
    return shared, groups, few


@program(integers(60, high=9), data(40).round())
def searches_and_removals(keys, x):
    items = [int(k) for k in keys if k > 1]
    for k in keys[:20]:
        if items.count(k) > 2:
            items.remove(k)
            del items[-2]
            items.append(items.pop(k) + (3, 8, 2, 4, 5, 6, 7).index(k))
    return items.copy() + [1] + items, items.index(5), max(items, key=lambda k: -abs(x[k]))


@program(data(37).round())
def sorting_is_stable(x):
    pairs = [(float(v), k) for k, v in enumerate(x) if k % 5]
    pairs.sort(key=lambda pair: abs(pair[0]), reverse=True)
    middles = [sorted((x[k - 2], x[k - 1], x[k]))[1] for k in range(len(x))]
    return pairs, sorted(pairs), middles


@program(data(12, 14))
def short_lists_as_rows(a):
    found, changed = [], []
    for i in range(len(a)):
        for j in range(a.shape[1]):
            if a[i, j] > 2:
                found.append([i, a[i, j]])
        changed.append([i, 0])
        changed[i // 2][1] += 1
    return found, np.array(found), changed


@program(data(20, 2, 3), [(k / 2, -k / 3) for k in range(20)])
def lists_of_arrays_and_of_pairs(a, points):
    rows, blocks = [], []
    for k, (x, y) in enumerate(points):
        rows.append(a[k, 0] * x + points[k - 3][1])
        blocks.append(a[k] * y)
    return np.vstack(rows), np.concatenate(rows), np.vstack(blocks)


@program(integers(60), data(60))
def heaps_and_short_sorts(keys, x):
    heap, top, ordered, middles = [], [0.0], [], []
    heapq.heappush(heap, x[0])
    heap += list(x)
    heapq.heapify(heap)
    for k in range(2, len(x)):
        middles.append(sorted([keys[k], x[k], 3.0, 3]))
        bisect.insort(ordered, heapq.heapreplace(heap, x[k] * 2))
        heapq.heappushpop(top, x[k])
    return heap, top, ordered, middles


test_a_program_compiles_as_a_whole = program.test()


def test_a_sort_with_a_nan_has_pythons_order():
    x = np.where(np.arange(40) % 7, data(40), np.nan)
    assert agrees(lambda x: sorted(v + 1 for v in x if v != 3), x, calls=2) == "plain"
