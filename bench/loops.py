"""Scalar loops as Numba's users write them. The same source runs under `numba.njit` and `jit`."""

import math

import numpy as np


def edit_distance(a, b):
    previous, current = np.arange(len(b) + 1), np.zeros(len(b) + 1, np.int64)
    for i in range(1, len(a) + 1):
        current[0] = i
        for j in range(1, len(b) + 1):
            cost = 0 if a[i - 1] == b[j - 1] else 1
            current[j] = min(previous[j] + 1, current[j - 1] + 1, previous[j - 1] + cost)
        previous, current = current, previous
    return previous[-1]


def time_warping(a, b):
    table = np.full((len(a) + 1, len(b) + 1), np.inf)
    table[0, 0] = 0.0
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            nearest = min(table[i - 1, j], table[i, j - 1], table[i - 1, j - 1])
            table[i, j] = abs(a[i - 1] - b[j - 1]) + nearest
    return table[-1, -1]


def knapsack(weights, values):
    capacity = 5000
    best = np.zeros((len(weights) + 1, capacity + 1))
    for i in range(len(weights)):
        for room in range(capacity + 1):
            best[i + 1, room] = best[i, room]
            if weights[i] <= room:
                best[i + 1, room] = max(best[i, room], best[i, room - weights[i]] + values[i])
    return best[-1, -1]


def biquad(signals):
    """A recursive filter along each row."""
    out = np.empty_like(signals)
    for channel in range(signals.shape[0]):
        first = second = 0.0
        for t in range(signals.shape[1]):
            x = signals[channel, t]
            y = 0.2 * x + first
            first, second = 0.4 * x + 0.37 * y + second, 0.2 * x - 0.2 * y
            out[channel, t] = y
    return out


def bilateral(image):
    height, width = image.shape
    out = np.zeros_like(image)
    for i in range(2, height - 2):
        for j in range(2, width - 2):
            total = weight = 0.0
            for di in range(-2, 3):
                for dj in range(-2, 3):
                    value = image[i + di, j + dj]
                    w = math.exp(-(di * di + dj * dj) / 4.0 - (value - image[i, j]) ** 2)
                    total += w * value
                    weight += w
            out[i, j] = total / weight
    return out


def breadth_first(neighbours):
    count = len(neighbours)
    distance, queue = np.full(count, -1), np.empty(count, np.int64)
    distance[0], queue[0], head, tail = 0, 0, 0, 1
    while head < tail:
        node = queue[head]
        head += 1
        for other in neighbours[node]:
            if distance[other] < 0:
                distance[other] = distance[node] + 1
                queue[tail] = other
                tail += 1
    return distance


def components(edges):
    """Union and find, with path halving."""
    parent = np.arange(len(edges))
    for k in range(len(edges)):
        a, b = edges[k, 0], edges[k, 1]
        while parent[a] != a:
            parent[a] = parent[parent[a]]
            a = parent[a]
        while parent[b] != b:
            parent[b] = parent[parent[b]]
            b = parent[b]
        parent[max(a, b)] = min(a, b)
    return parent


def escape_times(xs, ys):
    counts = np.zeros((len(ys), len(xs)), np.int32)
    for i in range(len(ys)):
        for j in range(len(xs)):
            c, z = complex(-2 + 2.6 * j / len(xs), -1.2 + 2.4 * i / len(ys)), 0j
            n = 0
            while n < 200 and z.real * z.real + z.imag * z.imag <= 4:
                z = z * z + c
                n += 1
            counts[i, j] = n
    return counts


def pair_forces(positions):
    forces = np.zeros_like(positions)
    for i in range(len(positions)):
        fx = fy = fz = 0.0
        for j in range(len(positions)):
            if i != j:
                dx = positions[j, 0] - positions[i, 0]
                dy = positions[j, 1] - positions[i, 1]
                dz = positions[j, 2] - positions[i, 2]
                square = dx * dx + dy * dy + dz * dz + 0.01
                scale = 1.0 / (square * math.sqrt(square))
                fx, fy, fz = fx + scale * dx, fy + scale * dy, fz + scale * dz
        forces[i, 0], forces[i, 1], forces[i, 2] = fx, fy, fz
    return forces


def pair_energy(positions):
    energy = 0.0
    for i in range(len(positions)):
        for j in range(i + 1, len(positions)):
            square = 0.5
            for axis in range(3):
                square += (positions[i, axis] - positions[j, axis]) ** 2
            inverse = 1.0 / square**3
            energy += 4.0 * (inverse * inverse - inverse)
    return energy


def fnv_hashes(rows):
    hashes = np.empty(len(rows), np.int64)
    for i in range(len(rows)):
        h = 2166136261
        for byte in rows[i]:
            h = ((h ^ int(byte)) * 16777619) & 0xFFFFFFFF
        hashes[i] = h
    return hashes


def count_keys(keys):
    """An open-addressed hash table."""
    size = 1 << 18
    slots, counts = np.full(size, -1), np.zeros(size, np.int64)
    for key in keys:
        at = (key * 40503) % size
        while slots[at] != -1 and slots[at] != key:
            at = (at + 1) % size
        slots[at] = key
        counts[at] += 1
    return counts


def collatz_lengths(starts):
    lengths = np.zeros(len(starts), np.int64)
    for i in range(len(starts)):
        n, steps = int(starts[i]) + 1, 0
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps += 1
        lengths[i] = steps
    return lengths


def insertion_sort(values):
    out = values.copy()
    for i in range(1, len(out)):
        key, j = out[i], i - 1
        while j >= 0 and out[j] > key:
            out[j + 1] = out[j]
            j -= 1
        out[j + 1] = key
    return out
