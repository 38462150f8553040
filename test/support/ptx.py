"""What the PTX that llgrad writes means, for `simulator`.

Whatever runs in the background happens as late as it may, and its destination holds NaN until
then. So a missing wait, or a stage that is given back too soon, changes the result.
"""

import re
from collections import defaultdict

import numpy as np

from llgrad import dtypes
from llgrad.ir.ops import Op
from llgrad.opencl.hopper import HIDDEN

SLOT = 1 << 40  # addresses for each argument
HALVES = {"f16": np.dtype(np.float16), "bf16": np.dtype(dtypes.bfloat16)}


class Memory:
    """A launch's arguments, and the local memory of the group that is running."""

    def __init__(self, arguments, parameters, areas):
        self.arguments, self.starts, end = arguments, {}, 1024
        self.sizes = {x.arg.slot: x.arg.size * x.dtype.itemsize for x in parameters}
        for area in sorted(areas, key=lambda area: area.arg.offset):
            start = self.starts.setdefault(area.arg.offset, -(-end // 1024) * 1024)
            end = max(end, start + area.arg.length * area.dtype.itemsize)
        self.local, self.maps = np.empty(-(-end // 8) * 8, np.uint8), {}

    def array(self, node):
        if node.op is Op.PARAM:
            return self.arguments[node.arg.slot].view(node.dtype)[: node.arg.size]
        return self.local[self.starts[node.arg.offset] :].view(node.dtype)[: node.arg.length]

    def address(self, node, index):
        start = node.arg.slot * SLOT if node.op is Op.PARAM else self.starts[node.arg.offset]
        return start + index * node.dtype.itemsize

    def read(self, addresses):
        """The halves at some global addresses, as bits."""
        slot, offsets = np.divmod(addresses, SLOT)
        if not slot.size:
            return 0
        assert (slot == slot.flat[0]).all() and offsets.max() < self.sizes[slot.flat[0]]
        return self.arguments[slot.flat[0]].view(np.uint16)[offsets // 2]

    def write_later(self, addresses, halves):
        """Spoil local memory, and give the function that fills it."""
        local = self.local.view(np.uint16)
        local[addresses // 2] = 0xFFFF
        return lambda: local.__setitem__(addresses // 2, halves)


class Signal:
    def __init__(self, count):
        self.count, self.arrived, self.phase, self.nbytes, self.copies = count, 0, 0, 0, []

    def has_ended(self, parity):
        assert self.arrived <= self.count, "more items arrived than a phase counts"
        if self.arrived == self.count and self.nbytes == 0 and self.phase % 2 == parity:
            for copy in self.copies:
                copy()
            self.arrived, self.phase, self.copies = 0, self.phase + 1, []
        return self.phase % 2 != parity

    def arrive(self, count):
        self.has_ended(self.phase % 2)
        self.arrived += count


class Group:
    def __init__(self, memory, items):
        self.memory, self.items, self.arrived = memory, items, 0
        self.signals, self.maps = {}, defaultdict(dict)
        memory.local[:] = 0xFF

    def barrier(self, count):
        goal = (self.arrived // self.items + 1) * self.items
        self.arrived += count
        return lambda: self.arrived >= goal


def _swizzled(addresses):
    return addresses ^ (addresses >> 7 & 7) << 4


def _from_blocks(words, half):
    """Words of each warp, as (warp, block, row, column)."""
    blocks = np.stack(words).view(half).astype(np.float32)
    return blocks.reshape(len(words), -1, 8, 8).swapaxes(0, 1)


def _left(words, half):
    """Four blocks of each warp, as (warp, row, k)."""
    blocks = _from_blocks(words, half).reshape(-1, 2, 2, 8, 8)
    return blocks.transpose(0, 2, 3, 1, 4).reshape(-1, 16, 16)


def _to_registers(sums):
    """From (warp, row, column) to (register, item)."""
    sums = sums.reshape(len(sums), 2, 8, -1, 4, 2)
    return sums.transpose(3, 1, 5, 0, 2, 4).reshape(-1, 32 * len(sums))


_MEANINGS = []


def _means(pattern):
    return lambda function: _MEANINGS.append((re.compile(pattern), function)) or function


class Processor:
    """Runs the instructions of up to four warps."""

    def __init__(self, group, items):
        self.group, self.memory, self.item = group, group.memory, np.arange(items)
        self.copies, self.batches, self.acquired = [], [[]], set()

    def execute(self, instruction, operands, active):
        """The lanes of the result, or else what to wait for, if anything."""
        self.active = active
        text = instruction.text.removeprefix(HIDDEN)
        is_hopper = re.search("wgmma|setmaxnreg|tensormap", text)
        assert bool(is_hopper) == (text != instruction.text), text
        assert ".sync" not in text or (active.reshape(-1, 32).T == active[::32]).all(), text
        match, meaning = next((m, f) for pattern, f in _MEANINGS if (m := pattern.search(text)))
        return meaning(self, *match.groups(), *operands)

    def one(self, value):
        (only,) = np.unique(value[self.active])
        return int(only)

    @_means(r"^bar\.warp|^fence\.proxy\.async|^setmaxnreg|^cp\.async\.bulk\.commit_group")
    def nothing(self):
        return None

    # Arithmetic

    @_means(r"^shfl\.sync\.(bfly|idx)\.b32 %0, %1, (\d+)")
    def shuffle(self, kind, number, x):
        return [x[self.item ^ int(number) if kind == "bfly" else self.item & ~31 | int(number)]]

    @_means(r"^cvt\.rn\.(\w+)x2\.f32 %0, %(\d), %(\d)")
    def pack(self, half, upper, lower, *operands):
        pairs = np.stack([operands[int(at) - 1] for at in (lower, upper)], 1)
        return [pairs.astype(HALVES[half]).view(np.uint32).ravel()]

    @_means(r"^(ex2|rcp|max)\.")
    def compute(self, name, *operands):
        return [{"ex2": np.exp2, "rcp": np.reciprocal, "max": np.fmax}[name](*operands)]

    # A warp's products

    @_means(r"^ldmatrix\.sync\.aligned\.m8n8\.x4(\.trans|)")
    def load_blocks(self, transposed, addresses):
        assert not (addresses % 16).any()
        rows = self.memory.local.view(np.uint16)[addresses[:, None] // 2 + np.arange(8)]
        blocks = rows.reshape(-1, 4, 8, 8).transpose((1, 0, 3, 2) if transposed else (1, 0, 2, 3))
        return list(blocks.reshape(4, -1).copy().view(np.uint32))

    @_means(r"^mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(\w+)")
    def multiply_blocks(self, half, *words):
        right = _from_blocks(words[4:6], HALVES[half]).swapaxes(2, 3).reshape(-1, 16, 8)
        return list(_to_registers(_left(words[:4], HALVES[half]) @ right) + words[6:])

    # A warpgroup's products

    def panel(self, lower, upper, lines, is_transposed, half):
        """What a descriptor points at, as (line, k)."""
        assert upper >> 30 == 1, "only rows of 128 bytes are simulated"
        start, blocks, groups = (16 * (x & 0x3FFF) for x in (lower, lower >> 16, upper))
        line, k = np.ogrid[:lines, :16]
        run, along = (k, line) if is_transposed else (line, k)
        addresses = (
            start + along // 64 * blocks + run // 8 * groups + run % 8 * 128 + along % 64 * 2
        )
        return self.memory.local.view(half)[_swizzled(addresses) // 2].astype(np.float32)

    @_means(r"mov\.b64 b, \{%\d+, (\d+)\}.*\.m64n(\d+)k16\.f32\.(\w+).* b, (\d), 1, 1, (.*);")
    def multiply_panels(self, upper, columns, half, adds, flags, *operands):
        count, half, flags = int(columns) // 2, HALVES[half], [*map(int, flags.split(","))]
        sums, (b, *a) = operands[: count * int(adds)], operands[count * int(adds) :]
        results, b = np.full((count, 128), np.nan, np.float32), self.one(b)
        lower = self.one(a[0]) if len(a) == 1 else None

        def finish():
            right = self.panel(b, int(upper), int(columns), flags[-1], half)
            left = (
                _left(a, half)
                if lower is None
                else self.panel(lower, int(upper), 64, flags[0], half)
            )
            results[:] = _to_registers(left.reshape(4, 16, 16) @ right.T) + (sums or 0)

        self.batches[-1].append(finish)
        return list(results)

    @_means(r"^wgmma\.fence")
    def start_products(self, *sums):
        return sums or None

    @_means(r"^wgmma\.commit_group")
    def commit_products(self):
        self.batches.append([])

    @_means(r"^wgmma\.wait_group\.sync\.aligned (\d+)")
    def await_products(self, pending, *sums):
        while len(self.batches) > int(pending) + 1:
            for finish in self.batches.pop(0):
                finish()
        return sums or None

    # Signals

    @_means(r"^mbarrier\.init\.shared\.b64 \[%0\], (\d+)")
    def initialize(self, count, signal):
        self.group.signals[self.one(signal)] = Signal(int(count))

    @_means(r"^mbarrier\.arrive\.")
    def arrive(self, signal):
        self.group.signals[self.one(signal)].arrive(self.active.sum())

    @_means(r"^mbarrier\.expect_tx\.shared\.b64 \[%0\], (\d+)")
    def expect_bytes(self, nbytes, signal):
        self.group.signals[self.one(signal)].nbytes += int(nbytes)

    @_means(r"mbarrier\.(?:try|test)_wait\.parity")
    def await_phase(self, signal, parity):
        signal, parity = self.group.signals[self.one(signal)], self.one(parity)
        return lambda: signal.has_ended(parity)

    # Copies

    @_means(r"^cp\.async\.c[ag]\.shared\.global \[%0\], \[%1\], (\d+)")
    def copy(self, nbytes, to, source, present=1):
        within, is_read = np.arange(0, int(nbytes), 2), self.active & (present > 0)
        assert (
            not (to[self.active] % int(nbytes)).any() and not (source[is_read] % int(nbytes)).any()
        )
        halves = np.zeros((len(to), len(within)), np.uint16)
        halves[is_read] = self.memory.read(source[is_read, None].astype(np.int64) + within)
        addresses = to[self.active, None] + within
        self.copies.append(self.memory.write_later(addresses, halves[self.active]))

    @_means(r"^cp\.async\.wait_all")
    def await_copies(self):
        while self.copies:
            self.copies.pop(0)()

    @_means(r"^cp\.async\.mbarrier\.arrive\.shared")
    def expect_copies(self, signal):
        self.group.signals[self.one(signal)].copies += self.copies
        self.copies = []

    @_means(r"^tensormap\.replace\.tile\.(\w+).*\[%0\], (?:(\d), )?(%1|\d+);")
    def encode(self, field, dimension, text, address, value=None):
        number = int(text) if value is None else self.one(value)
        self.group.maps[self.one(address)][field, int(dimension or 0)] = number

    @_means(r"^tensormap\.cp_fenceproxy")
    def export(self, to, source):
        self.memory.maps[self.one(to)] = self.group.maps[self.one(source)]

    @_means(r"^fence\.proxy\.tensormap::generic\.acquire")
    def acquire(self, address):
        self.acquired.add(self.one(address))

    @_means(r"^cp\.async\.bulk\.tensor\.(\d)d")
    def copy_box(self, rank, to, address, signal, *corner):
        assert self.active.sum() == 1 and self.one(address) in self.acquired
        fields, rank = self.memory.maps[self.one(address)], int(rank)
        box = [fields["box_dim", at] for at in range(rank)]
        strides = [2, *[fields["global_stride", at] for at in range(rank - 1)]]
        start, first = fields["global_address", 0], [self.one(x) for x in corner]
        assert fields["rank", 0] == rank - 1 and fields["swizzle_mode", 0] == 3
        assert box[0] == 64 and max(box) <= 256 and self.one(to) % 1024 == 0
        assert all(x % 16 == 0 for x in (start, 2 * first[0], *strides[1:]))
        points = np.indices(box[::-1]).reshape(rank, -1)[::-1].T + first
        exists = ((points >= 0) & (points < [fields["global_dim", at] for at in range(rank)])).all(
            1
        )
        halves = np.zeros(len(points), np.uint16)
        halves[exists] = self.memory.read(start + points[exists] @ strides)
        signal = self.group.signals[self.one(signal)]
        signal.nbytes -= halves.nbytes
        addresses = _swizzled(self.one(to) + 2 * np.arange(len(halves)))
        signal.copies.append(self.memory.write_later(addresses, halves))
