"""What is timed: each workload's inputs and its count of arithmetic, on each device."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

Shape = tuple[int, ...]


class Input(NamedTuple):
    """A random array: normal with deviation `scale`, or uniform over `bounds`."""

    shape: Shape
    scale: float = 1.0
    bounds: tuple[float, float] | None = None
    integer: bool = False


class Case(NamedTuple):
    """One row of the table."""

    workload: str  # the method of a Library that computes it
    inputs: tuple[Input, ...]
    size: str  # the shapes, in words
    flops: int = 0  # 0 where memory, not arithmetic, sets the roofline
    variant: str = ""  # empty for the yardstick's own shape
    dtype: str = "float32"
    transposed: tuple[int, ...] = ()  # the inputs that are stored with their last two axes swapped
    settings: tuple[tuple[str, int | str | Shape], ...] = ()  # the workload's keyword arguments
    parameters: int = 0  # that a model reads at each call
    is_program: bool = False  # whether the workload is a function of plain NumPy
    arguments: Callable[[], Sequence[Any]] | None = None  # makes them, in place of `inputs`

    @property
    def label(self) -> str:
        return f"{self.workload}/{self.variant}" if self.variant else self.workload

    @property
    def trains(self) -> bool:
        """Whether a call updates weights. The inputs are then a batch, labels and the weights."""
        return self.workload.endswith("_step")

    @property
    def is_model(self) -> bool:
        """Whether the workload is a function of `bench.models`, which makes its own weights."""
        return self.workload.startswith(("resnet", "yolo", "gpt", "transformers"))

    @property
    def has_state(self) -> bool:
        """Whether each call has another answer."""
        return self.trains or self.workload.endswith("_decode")


def in_words(shape: Shape) -> str:
    return "x".join(map(str, shape))


def _same(workload: str, count: int, *shape: int) -> Case:
    return Case(workload, (Input(shape),) * count, in_words(shape))


def _options(count: int) -> Case:
    spot, strike, years = (10, 50), (10, 50), (0.25, 2)
    inputs = tuple(Input((count,), bounds=bounds) for bounds in (spot, strike, years))
    return Case("options", inputs, str(count))


def _sum(*shape: int) -> Case:
    # Positive terms, so that the relative error doesn't depend on how much cancels.
    return Case("sum", (Input(shape, bounds=(0, 1)),), in_words(shape))


def _layernorm(rows: int, columns: int) -> Case:
    inputs = (Input((rows, columns)), Input((columns,)), Input((columns,)))
    return Case("layernorm", inputs, in_words((rows, columns)))


def _nearest(queries: int, points: int, axes: int) -> Case:
    inputs = (Input((queries, axes)), Input((points, axes)))
    size = f"{queries}x{points} in {axes}-D"
    return Case("nearest", inputs, size, 3 * queries * points * axes)


def _matmul(m: int, k: int, n: int, workload: str = "matmul") -> Case:
    return Case(workload, (Input((m, k)), Input((k, n))), f"{m}x{k} @ {k}x{n}", 2 * m * k * n)


def _gemv(m: int, k: int) -> Case:
    return Case("gemv", (Input((m, k)), Input((k,))), in_words((m, k)), 2 * m * k)


def weights(*shape: int) -> Input:
    return Input(shape, scale=prod(shape[1:]) ** -0.5)


def dense(m: int, k: int, n: int) -> Case:
    inputs = (Input((m, k)), weights(n, k), Input((n,)))
    return Case("dense", inputs, f"{m}x{k} to {n}", 2 * m * k * n)


def _conv(image: Shape, channels: int) -> Case:
    inputs = (Input(image), weights(channels, image[1], 3, 3))
    return Case("conv", inputs, f"{in_words(image)} to {channels}", 2 * prod(image) * channels * 9)


def attention(*shape: int) -> Case:
    # Two products, of which the causal mask leaves half.
    return _same("attention", 3, *shape)._replace(flops=2 * prod(shape) * shape[2])


def _labels(batch: int) -> Input:
    return Input((batch,), bounds=(0, 10), integer=True)


def attention_grad(*shape: int) -> Case:
    """Attention and its three gradients, which are added up: six products, of which half count."""
    case = _same("attention_grad", 4, *shape)
    return case._replace(flops=6 * prod(shape) * shape[2], settings=(("is_causal", True),))


def _mlp_step(batch: int, hidden: int) -> Case:
    layers = (weights(hidden, 784), Input((hidden,), 0.1), weights(10, hidden), Input((10,), 0.1))
    flops = 2 * batch * hidden * (2 * 784 + 3 * 10)  # the batch needs no gradient
    inputs = (Input((batch, 784)), _labels(batch), *layers)
    return Case("mlp_step", inputs, f"784-{hidden}-10, batch {batch}", flops)


def _cnn_step(batch: int, side: int) -> Case:
    features = 64 * (side // 4) ** 2
    layers = (weights(32, 1, 3, 3), weights(64, 32, 3, 3), weights(10, features))
    image = (batch, 1, side, side)
    flops = 2 * batch * (2 * 288 * side**2 + 3 * 64 * 288 * (side // 2) ** 2 + 3 * 10 * features)
    inputs = (Input(image), _labels(batch), *layers, Input((10,), 0.1))
    return Case("cnn_step", inputs, in_words(image), flops)


def _family(yardstick: Case, **variants: Case) -> list[Case]:
    return [yardstick, *(case._replace(variant=name) for name, case in variants.items())]


def _float64(case: Case) -> Case:
    return case._replace(dtype="float64")


def _transposed(case: Case, index: int = 0) -> Case:
    return case._replace(transposed=(index,))


CPU_CASES = [
    *_family(
        _same("chain", 2, 1 << 22),
        prime=_same("chain", 2, 1_000_003),
        transposed=_transposed(_same("chain", 2, 2039, 2053), 1),
        float64=_float64(_same("chain", 2, 1 << 21)),
    ),
    *_family(_options(1 << 21), prime=_options(500_009), float64=_float64(_options(1 << 20))),
    *_family(
        _same("axpy", 2, 1 << 24),
        prime=_same("axpy", 2, 1_000_003),
        float64=_float64(_same("axpy", 2, 1 << 23)),
    ),
    *_family(_sum(1 << 24), prime=_sum(1_000_003), float64=_float64(_sum(1 << 23))),
    *_family(
        _same("colsum", 1, 4096, 4096),
        short=_same("colsum", 1, 500_009, 13),
        long=_same("colsum", 1, 31, 250_007),
        transposed=_transposed(_same("colsum", 1, 2039, 4099)),
    ),
    *_family(
        _same("softmax", 1, 4096, 1024),
        short=_same("softmax", 1, 200_003, 10),
        long=_same("softmax", 1, 61, 50_257),
        float64=_float64(_same("softmax", 1, 2039, 1021)),
    ),
    *_family(
        _layernorm(4096, 1024),
        short=_layernorm(100_003, 31),
        long=_layernorm(61, 65_537),
        float64=_float64(_layernorm(2039, 1021)),
    ),
    *_family(
        _same("transpose", 1, 4096, 4096),
        prime=_same("transpose", 1, 2039, 3001),
        short=_same("transpose", 1, 1_000_003, 3),
        float64=_float64(_same("transpose", 1, 2048, 2048)),
    ),
    *_family(
        _same("stencil", 1, 2048, 2048),
        prime=_same("stencil", 1, 1021, 3001),
        short=_same("stencil", 1, 100_003, 19),
        float64=_float64(_same("stencil", 1, 1531, 1531)),
    ),
    *_family(
        _nearest(2048, 2048, 3),
        prime=_nearest(1009, 1531, 7),
        float64=_float64(_nearest(1531, 1531, 3)),
    ),
    *_family(
        _matmul(1024, 1024, 1024),
        short=_matmul(16, 2048, 2048),
        transposed=_transposed(_matmul(768, 768, 768)),
        float64=_float64(_matmul(768, 768, 768)),
    ),
    *_family(
        _matmul(1000, 777, 513, "matmul_odd"),
        prime=_matmul(251, 257, 263, "matmul_odd"),
        long=_matmul(61, 20_011, 67, "matmul_odd"),
        transposed=_transposed(_matmul(1009, 509, 773, "matmul_odd"), 1),
    ),
    *_family(
        _gemv(4096, 4096),
        short=_gemv(200_003, 37),
        transposed=_transposed(_gemv(3001, 4099)),
        float64=_float64(_gemv(2039, 3001)),
    ),
    *_family(
        dense(512, 768, 3072),
        prime=dense(251, 769, 1531),
        short=dense(8, 768, 3072),
        float64=_float64(dense(256, 768, 1536)),
    ),
    *_family(
        _conv((8, 64, 56, 56), 64),
        prime=_conv((3, 37, 53, 59), 43),
        short=_conv((16, 256, 7, 7), 256),
    ),
    *_family(
        attention(2, 12, 512, 64),
        prime=attention(3, 5, 389, 40),
        short=attention(64, 8, 32, 64),
    ),
    *_family(
        _same("tiny", 2, 16), prime=_same("tiny", 2, 13), float64=_float64(_same("tiny", 2, 16))
    ),
    *_family(
        attention_grad(2, 12, 512, 64),
        prime=attention_grad(3, 5, 389, 40),
        long=attention_grad(1, 4, 2048, 64),
    ),
    *_family(_mlp_step(128, 128), prime=_mlp_step(61, 251), float64=_float64(_mlp_step(128, 128))),
    *_family(_cnn_step(128, 28), prime=_cnn_step(37, 31)),
]

GPU_CASES = [
    *_family(_same("chain", 2, 1 << 26), prime=_same("chain", 2, 50_000_017)),
    *_family(_sum(1 << 26), prime=_sum(50_000_017)),
    *_family(
        _same("softmax", 1, 16384, 4096),
        prime=_same("softmax", 1, 16381, 3001),
        short=_same("softmax", 1, 3_000_017, 10),
        long=_same("softmax", 1, 1021, 50_257),
    ),
    *_family(
        _layernorm(16384, 4096), prime=_layernorm(16381, 3001), short=_layernorm(1_000_003, 31)
    ),
    *_family(
        _same("transpose", 1, 16384, 4096),
        prime=_same("transpose", 1, 12007, 4099),
        short=_same("transpose", 1, 10_000_019, 3),
    ),
    _matmul(4096, 4096, 4096),
    _matmul(4000, 3111, 2051, "matmul_odd"),
    _matmul(4096, 4096, 4096, "matmul_half")._replace(dtype="float16"),
    _conv((64, 64, 56, 56), 64),
    attention(8, 12, 1024, 64),
    _cnn_step(128, 28),
]
