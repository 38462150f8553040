"""What a backend provides, and how devices are found by name."""

import importlib
import math
import time
from abc import ABC, ABCMeta, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from numpy.typing import NDArray

from llgrad.engine.locks import graph_lock
from llgrad.engine.memory import MemoryPool
from llgrad.engine.program import Program
from llgrad.ir.dtype import DType
from llgrad.ir.ops import Transform
from llgrad.ir.uop import UOp
from llgrad.lower.backend import AttentionShape, Registers
from llgrad.lower.choices import Choices
from llgrad.lower.complex import split_complex
from llgrad.settings import settings

if TYPE_CHECKING:
    from llgrad.lower.control.plans import LoopPlan
    from llgrad.lower.control.routine import Routine
    from llgrad.lower.fusion.overwrite import Step

# The module of each built-in backend. Others register in the "llgrad.backends" entry point
# group. Either way, `open_device(name)` in that module makes the device.
BACKENDS = {"CPU": "llgrad.llvm.device", "OPENCL": "llgrad.opencl.device"}


class Renderer(ABC):
    """Turns kernels into source code for one target."""

    key: str  # everything about the target that the code depends on
    parallel_rows: int  # fewer rows than this can't keep the device busy
    builders = 1  # threads that may be in `compile` at once
    has_float64 = True
    registers: Registers | None = None  # None unless its device's `link` runs procedures
    scatters_in_order = False  # one value at a time; long float32 sums then go through float64
    folds_pairs = False  # whether it reduces by ARGEXTREME; otherwise argmax takes two passes
    looks_up = False  # whether it has plans for RANGE_SORT, RANKED, NTH and BISECT
    prefers_channels_last = False  # in the images between convolutions

    @property
    def host(self) -> "Renderer":
        """The CPU's renderer, for kernels that a routine calls."""
        return Device[Device.CPU].renderer

    def fuses_attention(self, shape: AttentionShape) -> bool:
        """Whether `lower` wants attention of this shape as one kernel, reducing by SOFTMAX."""
        return False

    def trains_attention(self, shape: AttentionShape) -> bool:
        """As `fuses_attention`, but with dropout, row statistics and a fused gradient."""
        return False

    def fuses_fourier(self, transform: Transform, dtype: DType, lines: int) -> bool:
        """Whether one kernel should transform this many lines of this dtype, by RANGE_FOURIER."""
        return False

    def for_any_alignment(self) -> "Renderer":
        """A renderer whose kernels can store to memory that is aligned only to its elements."""
        return self

    def plans_run_time_extents(self, nodes: Sequence[UOp]) -> bool:
        """Whether a kernel of these nodes would stay fast if its extents were arguments."""
        return False

    def stays_within_extents(self, kernel: UOp) -> bool:
        """Whether a kernel's plan touches no more of a buffer than its run-time extents give it.

        If not, its buffers are allocated for the largest sizes.
        """
        return True

    def pad_temporaries(self, steps: "list[Step]", kept: Collection[UOp]) -> "list[Step]":
        """A schedule's steps, with any padding that its plans want in values that aren't `kept`."""
        return steps

    def lower(self, kernel: UOp, choices: Choices | None = None) -> UOp:
        """From a KERNEL to a PROGRAM that `render` only has to print."""
        return self.finish(split_complex(self.plan(kernel, choices or Choices())))

    @abstractmethod
    def plan(self, kernel: UOp, choices: Choices) -> UOp:
        """Build a KERNEL's loops. The decisions that can be overridden go through `choices`."""

    def finish(self, program: UOp) -> UOp:
        """Rewrite a PROGRAM in the operations that the target has."""
        return program

    @abstractmethod
    def render(self, program: UOp) -> str:
        """The source of a module with a function `phase0`, `phase1`, ... for each phase."""

    @abstractmethod
    def compile(self, source: str) -> bytes:
        """The binary that the device loads. It goes in the disk cache."""

    def assembly(self, source: str) -> str:
        """The machine's code as text, if the backend can show it."""
        return ""


class Call(NamedTuple):
    """A step that runs a program. `slots` gives the frame's slot for each of its arguments."""

    program: Program
    slots: tuple[int, ...]
    backward: bool = False  # for a profile


class Require(NamedTuple):
    """A step that stops the sequence unless the bool in the block at `slot` is true."""

    slot: int
    message: str


# Takes a frame: memory blocks, and then scalars as unsigned bit patterns. Gives -1, or the
# position of the `Require` that failed. Any number of threads may call one at once.
Runner = Callable[[list[Any], Sequence[int]], int]
# Takes the same frame, waits for the kernels to finish, and gives the seconds that they took.
Timer = Callable[[list[Any], Sequence[int]], float]


class Roofline(NamedTuple):
    """A device's peak rates, per second."""

    float32_operations: float
    float64_operations: float
    nbytes: float  # read and written, in its main memory


class ArraySlot(NamedTuple):
    """An ndarray whose data is `offset` bytes into a slot's block."""

    slot: int | None  # None if no kernel uses it
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Signature(NamedTuple):
    """Describes how a direct call fills a frame from ndarrays and floats."""

    arguments: list[ArraySlot]
    results: list[ArraySlot]
    floats: list[tuple[int, int, DType]]  # the slot, the place among the floats, the dtype
    temporaries: dict[int, int]  # bytes, by slot
    constants: dict[int, Any]  # blocks, by slot


# Takes a list of ndarrays and one of floats, and gives a list of new ndarrays. It gives None if an
# ndarray isn't as the signature says, or if a `Require` fails.
DirectCall = Callable[[list[Any], list[Any]], list[Any] | None]


class Abandoned(Exception):
    """Raised when a routine fails one of its checks. The argument is the reason."""


class RoutineResults(NamedTuple):
    outputs: tuple[Any, ...]
    memory: dict[int, Any]  # the bytes of each allocation, by address
    resident: Sequence[tuple[int, Any]] = ()  # a Buffer for each whose bytes are still on a device


class CompiledRoutine(Protocol):
    name: str
    addresses: list[int]  # the places of the inputs that are pointers
    loops: "list[LoopPlan]"
    source: str
    # A cheaper way to call a routine that allocates nothing and launches nothing. It takes the
    # inputs, and returns the outputs, or None if a check fails. Signal handlers run as in any other
    # call.
    brief_call: Callable[..., tuple[Any, ...] | None] | None = None

    def stages(self) -> list[tuple[str, float, str]]:
        """The name, the seconds and the resulting text of each pass. The last gives assembly."""

    def __call__(self, inputs: Sequence[Any], poll: Callable[[], object] | None) -> RoutineResults:
        """Run the routine.

        `poll` is called now and then on this thread. If it raises, so does the routine. Once it has
        returned True, so does each `Listen`.
        """


class _Devices(ABCMeta):
    """Gives `Device["CPU"]` and `Device.default`."""

    def __getitem__(cls, name: "str | Device") -> "Device":
        if isinstance(name, Device):
            return name
        if not isinstance(name, str):
            raise TypeError(f'a device is a name such as "CPU", not {name!r}')
        return _opened.get(name) or _open(name)

    @property
    def default(cls) -> "Device":
        return cls[settings.device]


class Device(metaclass=_Devices):
    """A place where tensors live and kernels run. `Device["CPU"]` gives one by name.

    >>> llgrad.Device["CPU"].name
    'CPU'
    """

    CPU = "CPU"
    GPU = "OPENCL"

    name: str
    description: str = ""  # of the hardware, for people
    renderer: Renderer
    pool: MemoryPool[Any]
    has_routines = False  # whether it has `link_routine`

    @abstractmethod
    def copy_in(self, block: Any, array: NDArray[Any]) -> None:
        """Fill the start of a block with an array's elements, in row-major order."""

    @abstractmethod
    def copy_out(self, block: Any, array: NDArray[Any]) -> None:
        """Fill a contiguous array from the start of a block."""

    @abstractmethod
    def link(self, steps: Sequence[Call | Require], blocks: int) -> Runner:
        """Prepare steps to run in order, on frames that start with this many blocks."""

    def link_timed(self, calls: Sequence[Call], blocks: int) -> Timer:
        """As `link`, but the result returns its run time.

        By default that is by the host's clock.
        """
        run = self.link(calls, blocks)

        def timer(frame: list[Any], scalars: Sequence[int]) -> float:
            self.synchronize()
            start = time.perf_counter()
            run(frame, scalars)
            self.synchronize()
            return time.perf_counter() - start

        return timer

    def measure_roofline(self) -> Roofline | None:
        """Measure the device's limits, in a second or so, if the backend can."""
        return None

    def link_direct(
        self, steps: Sequence[Call | Require], blocks: int, scalars: list[int], signature: Signature
    ) -> DirectCall | None:
        """As `link`, but the result takes ndarrays in one native call. None if that won't pay."""
        return None

    def link_routine(self, routine: "Routine") -> CompiledRoutine:
        """Compile a routine. Its pointers are addresses on the CPU, else ndarrays or Buffers."""
        raise NotImplementedError

    def host_view(self, block: Any) -> NDArray[Any] | None:
        """A block's bytes without a copy, if they are in the host's memory."""
        return None

    def as_owner(self, array: NDArray[Any]) -> NDArray[Any]:
        """Wrap a dense array over one of its blocks, so that NumPy sees it as owning its data."""
        return array

    def borrow(self, array: NDArray[Any]) -> Any:
        """A block over a contiguous array's own memory."""
        raise ValueError(f"{self.name} can't share memory with the host")

    def synchronize(self) -> None:
        """Wait for every kernel that has been started."""

    def __repr__(self) -> str:
        return f"Device[{self.name!r}]"


_opened: dict[str, Device] = {}


def opened_devices() -> list[Device]:
    return list(dict.fromkeys(_opened.values()))


def _open(spelling: str) -> Device:
    name = spelling.strip().upper()
    with graph_lock:  # so that a fork never sees a half-opened device
        if name not in _opened:
            device = _backend(name.partition(":")[0]).open_device(name)
            _opened[name] = _opened.setdefault(device.name, device)
        return _opened.setdefault(spelling, _opened[name])


def _backend(name: str) -> Any:
    if name in BACKENDS:
        return importlib.import_module(BACKENDS[name])
    from importlib.metadata import entry_points

    others = {entry.name.upper(): entry for entry in entry_points(group="llgrad.backends")}
    if name not in others:
        raise ValueError(f"unknown device {name!r}: choose from {', '.join([*BACKENDS, *others])}")
    return others[name].load()
