"""Functions for the interpreter's control flow and exceptions, in the form of constructs.py."""

import contextlib
import itertools

from test.frontend.constructs import (
    Base,
    Colour,
    Manager,
    Point,
    Refused,
    construct,
    fail,
)

# Control


@construct
def for_loops(log, n):
    for i in range(3):
        for j, letter in enumerate("ab"):
            if j == n:
                continue
            if i + j > n + 1:
                break
            log.append((i, letter))
        else:
            log.append("else")
    for key, value in {"a": 1, "b": n}.items():
        for x, y in zip([1, 2], reversed((3, 4))):
            if value == 2:
                return key, x, y
    return None


@construct
def while_loops(log, n):
    while n < 3:
        n += 1
        if n == 2:
            continue
        log.append(n)
    else:
        log.append("else")
    while True:
        if (n := n - 1) < 1:
            break
    return n


@construct
def library_iterators(log, n):
    for a, b in itertools.product(range(2), [n]):
        log.append((a, b))
    for x in itertools.islice(itertools.chain([n], itertools.count()), 3):
        log.append(x)
    items = iter([1, 2])
    return next(items), next(items), next(items, "end")


@construct
def comprehensions(log, n):
    x = "kept"
    rows = [[x * y for x in range(y)] for y in range(n + 1) if y != 1]
    pairs = {x: y for x in range(2) for y in range(x + 1)}
    return rows, pairs, {x % 2 for x in range(n)}, [last := x + 1 for x in (n, 1)], last, x


@construct
def failing_comprehension(log, n):
    x = "kept"
    try:
        return [1 // x for x in (1, n)]
    except ZeroDivisionError:
        return x


@construct
def generators(log, n):
    def count(stop, *, step=1):
        at = 0
        while at < stop:
            log.append(at)
            yield at
            at += step

    for x in count(n):
        log.append(("got", x))
    a, b = count(2)
    return a, b, sum(x * n for x in count(3, step=2)), next(count(1))


@construct
def delegation(log, n):
    def inner():
        got = yield 1
        log.append(got)
        return n

    def outer():
        log.append((yield from inner()))
        yield from [2, 3]

    items = outer()
    return next(items), items.send("sent"), list(items)


@construct
def generator_with_cleanup(log, n):
    def items():
        with Manager(log):
            try:
                yield n
                yield 1 // n
            except ZeroDivisionError:
                log.append("caught")
            finally:
                log.append("finally")

    return [x for x in items()]  # noqa: C416


@construct
def matching(log, n):
    subjects = [n, "text", None, [n], (1, 2, 3), {"k": n, "z": 0}, Point(n, 1), Colour.BLUE, 1.5]
    for subject in subjects:
        match subject:
            case 0 | 1 as small:
                log.append(small)
            case int(k) if k > 2:
                log.append(-k)
            case str() | None:
                log.append("simple")
            case [only]:
                log.append(only)
            case [first, *rest]:
                log.append((first, rest))
            case {"k": 0}:
                log.append("zero")
            case {"k": value, **others}:
                log.append((value, others))
            case Point(x, y=1):
                log.append(x)
            case Colour.BLUE:
                log.append("blue")
            case _:
                log.append("other")


# Exceptions


@construct
def handlers(log, n):
    for error in (KeyError("k"), Refused(n), TypeError, None):
        try:
            if error:
                fail(error)
        except (KeyError, IndexError) as caught:
            log.append(caught.args)
        except ValueError as caught:
            log.append(caught.code)
        except Exception:
            log.append("other")
        else:
            log.append("else")
        finally:
            log.append("finally")


@construct
def errors_of_operations(log, n):
    attempts = (lambda: 1 // n, lambda: [0][n], lambda: {}[n], lambda: Base(n).no, lambda: int("x"))
    for attempt in attempts:
        try:
            log.append(attempt())
        except (ArithmeticError, LookupError, AttributeError, ValueError) as error:
            log.append((type(error).__name__, error.args))
    try:
        _, _ = tuple(range(n))
    except ValueError as error:
        return error.args


@construct
def reraising(log, n):
    try:
        try:
            try:
                assert n > 1, "small"
                raise Refused(n)
            except AssertionError:
                log.append("again")
                raise
            finally:
                log.append("finally")
        except Refused as error:
            raise KeyError(n) from error
    except (KeyError, AssertionError) as error:
        return error.args


@construct
def leaving_through_finally(log, n):
    for k in range(3):
        try:
            if k < n:
                continue
            if k == 1:
                break
            return k
        finally:
            log.append(k)
    return "end"


@construct
def with_blocks(log, n):
    with Manager(log) as first, Manager(log, swallows=True):
        log.append(1 // n)
    for k in range(3):
        with first:
            if k == n:
                return k
            if k:
                break
    return None


@construct
def with_block_that_passes_an_error_on(log, n):
    try:
        with Manager(log):
            log.append(1 // n)
    except ZeroDivisionError:
        log.append("caught")
    with contextlib.suppress(KeyError), contextlib.nullcontext(n) as value:
        log.append({1: "one"}[value])


@contextlib.contextmanager
def noting(log):
    log.append("before")
    try:
        yield len(log)
    finally:
        log.append("after")


@construct
def generator_as_manager(log, n):
    with noting(log) as count:
        log.append(count + n)
