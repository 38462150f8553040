"""Runs a program twice, interpreted and compiled, and compares what it yields."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from llgrad.engine.cell import Cell, traced_by
from llgrad.ir.uop import UOp
from llgrad.ir.verify import verify_tensor
from llgrad.tensor import Tensor, generator
from llgrad.testing.conditions import under_test
from llgrad.testing.estimates import Estimate, describe_mismatch
from llgrad.testing.interpreter import Interpreter

Yielded = Tensor | tuple[Tensor, ...]

# What a program that is itself wrong can raise. Shrinking makes many of those.
_MISTAKES = (ArithmeticError, IndexError, NameError, RuntimeError, TypeError, ValueError)


class InvalidProgramError(ValueError):
    """The program fails even when it is interpreted, so it says nothing about the compiler."""


def check_program(
    program: Callable[..., Iterable[Yielded]],
    arguments: Sequence[Any] | None = None,
    *,
    device: str | None = None,
    plan: int = 0,
) -> None:
    """Assert that each tensor that a generator function yields has the interpreter's value.

    The tensors of a tuple are computed together. `program` is called with each of `arguments`
    in turn, or else with none. It runs on `device` with every stage verified and, on the CPU,
    with buffers against guard pages: a stray access ends the process. Any `plan` but 0 seeds
    another vector width, thread count and tuning. No other thread may use llgrad meanwhile.

    >>> def program():
    ...     yield Tensor([1.0, 2.0]).softmax()
    >>> check_program(program, device="CPU")
    """
    calls = [()] if arguments is None else [(argument,) for argument in arguments]
    if not calls:
        raise ValueError("arguments is empty, so nothing would be checked")
    with under_test(device, plan) as tested:
        try:
            expected = [_interpreted(program, call) for call in calls]
        except _MISTAKES as error:
            raise InvalidProgramError(f"the program can't be interpreted: {error!r}") from error
        generator.forget(tested)  # both runs draw the same random numbers
        for call, estimates in zip(calls, expected):
            title = f"{getattr(program, '__name__', 'program')}({', '.join(map(repr, call))})"
            _compare(program(*call), estimates, title)


def _compare(results: Iterable[Yielded], estimates: list[Estimate], title: str) -> None:
    count = 0
    for result in results:
        tensors = _tensors(result)
        Tensor.realize(*tensors)
        arrays = [tensor.numpy() for tensor in tensors]
        del result, tensors  # a tensor that is still held can't be overwritten in place
        for array in arrays:
            if problem := describe_mismatch(array, estimates[count]):
                raise AssertionError(f"result {count} of {title}: {problem}")
            count += 1
    assert count == len(estimates), f"{title} yields {count} results, not {len(estimates)}"


def _tensors(result: Yielded) -> tuple[Tensor, ...]:
    tensors = result if isinstance(result, tuple) else (result,)
    if not tensors or not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise TypeError(f"a program yields Tensors or tuples of them, not {result!r}")
    return tensors


def _interpreted(
    program: Callable[..., Iterable[Yielded]], call: tuple[Any, ...]
) -> list[Estimate]:
    with nothing_computed():
        nodes = [tensor.uop for result in program(*call) for tensor in _tensors(result)]
    if not nodes:
        raise ValueError("it yields nothing")
    interpreter = Interpreter()
    for node in nodes:
        verify_tensor(node)
    return [interpreter.estimate(node) for node in nodes]


class _Lazy:
    """A trace that only keeps graphs pending. Under it, `jit` calls the plain function."""

    may_abandon = is_routine = False

    def require_checks(self, checks: list[UOp]) -> None:
        """They run with their values."""

    def admit(self, value: UOp) -> UOp:
        return value

    def adopt(self, cell: Cell) -> None:
        """Every cell holds its own value."""

    def owns(self, cell: Cell) -> bool:
        return True

    def load(self, cell: Cell, field: str) -> NoReturn:
        raise AssertionError("this trace owns every cell")

    def store(self, cell: Cell, field: str, new: Any) -> NoReturn:
        raise AssertionError("this trace owns every cell")

    def require_known(self, node: UOp) -> NoReturn:
        raise RuntimeError("a program under test yields its tensors, and doesn't read them")

    def show(self, cell: Cell, writes: bool) -> None:
        """No memory is lent."""

    def number(self, size: UOp) -> NoReturn:
        raise AssertionError("no size is left to run time under this trace")

    def measure(self, mask: UOp, device: Any) -> None:
        """No count is a run-time size."""

    def is_sparse(self, mask: UOp, device: Any) -> bool:
        return False

    def interpret(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        return function(*args, **keywords)


@contextmanager
def nothing_computed() -> Iterator[None]:
    with traced_by(_Lazy()):
        yield
