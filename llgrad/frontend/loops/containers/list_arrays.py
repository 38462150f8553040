"""A routine's lists as arrays: for `np.array`, `np.stack`, `np.concatenate` and `np.interp`."""

import operator
from typing import Any

import numpy as np

from llgrad.frontend.loops.containers.lists import fields_of, length, rows_of
from llgrad.frontend.loops.core.context import DECLINED, LoopContext, loop_rule
from llgrad.frontend.loops.core.forms import Structure
from llgrad.frontend.loops.core.stand_ins import require, stands_in
from llgrad.frontend.loops.core.values import Limit, List, NdArray, dtype_of, is_ndarray
from llgrad.frontend.loops.numpy import calls
from llgrad.ir.dtype import FLOAT64, DType
from llgrad.ir.uop import complex_of
from llgrad.lower.control.routine import newest
from llgrad.numpy.binning import interp_of_any_length


@loop_rule(np.stack)
def _stacked(t: LoopContext, items: Any, /) -> Any:
    if type(items) is List:
        t.builder.check(t.builder.at_most(1, length(t, items)), "a list is empty")
    return _as_array(t, items)


@loop_rule(np.array, np.asarray)
def _as_array(t: LoopContext, items: Any, /, dtype: Any = None) -> Any:
    if type(items) is not List:
        return DECLINED
    parts, fields = items.type.parts, fields_of(t, items.type)[0]
    kinds = {x.kind for x in parts.values() if type(x) is Structure}
    is_complex = complex in kinds
    if not parts or kinds & {list, str} or any(len(path) > 1 for path in parts):
        raise Limit("an array of this list")
    columns = [column(t, items, parts[path], fields[path]) for path in fields]
    is_like_empty = len(parts) == len(columns[0].shape) == 1  # which has one axis, of float64
    if is_complex:
        columns = [t.pending(NdArray(node=complex_of(*[x.node for x in columns if x.node])))]
    if not is_like_empty or (dtype is None and columns[0].dtype != FLOAT64):
        t.builder.check(t.builder.at_most(1, length(t, items)), "a list is empty")
    if dtype is not None:
        columns = [t.call(_converted, (x, dtype)) for x in columns]
    return columns[0] if len(parts) == 1 or is_complex else t.call(np.stack, (tuple(columns), 1))


def _converted(column: Any, dtype: Any) -> Any:
    """Cast a column, and abandon the routine where NumPy would refuse a number."""
    result = column.astype(dtype)
    if result.dtype.kind in "iu" and not np.all((result == column) & (abs(column) <= 2**53)):
        raise ValueError
    return result


def column(t: LoopContext, items: List, part: Any, fields: list[tuple[int, DType]]) -> NdArray:
    """One field of each item, in the dtype that NumPy would give them together."""
    if type(part) is Structure:
        rows = rows_of(t, items, *fields[0], part.details[1])
        return t.pending(NdArray(node=t.expander.read(rows)))
    kinds = [t.lessons.tags[code] for code in part.tags]
    if any(type(kind) is tuple for kind in kinds) or (int in kinds and fields[-1][1].kind == "u"):
        raise Limit("an array of this list")
    dtype = np.result_type(*map(dtype_of, kinds))
    values = t.expander.read(rows_of(t, items, *fields[-1]))
    if narrower := [code for code, kind in zip(part.tags, kinds) if dtype_of(kind) != dtype]:
        tags = t.pending(NdArray(node=t.expander.read(rows_of(t, items, *fields[0]))))
        is_widest = t.call(np.not_equal, (tags, narrower[0]))
        for code in narrower[1:]:
            is_widest = t.call(operator.and_, (is_widest, t.call(np.not_equal, (tags, code))))
        t.builder.check(t.call(np.any, (is_widest,)).node, "a list lacks its widest type")
    return t.pending(NdArray(node=values.cast(dtype)))


@loop_rule(np.interp)
def _interp(t: LoopContext, x: Any, xp: Any, fp: Any) -> Any:
    """Interpolate in a table whose length a loop computes."""
    tables = [t.call(np.array, (y,)) if type(y) in (List, list) else y for y in (xp, fp)]
    arrays = [t.array(y) for y in tables if is_ndarray(y)]
    counts = [y.shape[0] for y in arrays if y.masked is None and len(y.shape) == 1]
    if len(counts) < 2 or max(map(newest, counts)) < 0 or arrays[1].dtype.kind == "c":
        return DECLINED
    t.builder.check(t.builder.at_most(1, counts[0]), "it interpolates in an empty table")
    t.require_equal(counts[0], counts[1], "the lengths of two arrays differ")
    return calls.call(t, interp_of_any_length, (x, *tables))


def _is_one_list(t: LoopContext, items: Any, /) -> bool:
    return type(items) is List


@stands_in(_is_one_list, np.concatenate)
def _concatenate(items: list[Any]) -> Any:
    require((stacked := np.stack(items)).ndim > 1)
    return stacked.reshape(len(stacked) * stacked.shape[1], *stacked.shape[2:]).copy()


@stands_in(_is_one_list, np.vstack)
def _stack_rows(items: list[Any]) -> Any:
    require((stacked := np.stack(items)).ndim > 1)
    return stacked if stacked.ndim == 2 else _concatenate(items)
