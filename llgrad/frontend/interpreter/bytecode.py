"""Translates the bytecode of Python 3.11 to 3.15 into one instruction set.

The stack keeps CPython's own layout between its instructions, so that a frame can be handed back.
Where one of them becomes several, only the first touches an object.
"""

import dis
import inspect
import operator
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from types import CodeType
from typing import Any, NamedTuple

from llgrad.engine.cache import LRUCache
from llgrad.frontend.interpreter import primitives

VERSION = sys.version_info[1]
IS_SUPPORTED = sys.implementation.name == "cpython" and sys.version_info[:2] <= (3, 15)

_ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE
_ITERATOR_SLOTS = 2 if VERSION >= 15 else 1  # 3.15 keeps an index, or NULL, above an iterator


class Instruction(NamedTuple):
    """One instruction of the machine."""

    op: str  # the name of the machine's method that runs it
    arg: Any
    offset: int  # of CPython's instruction, with its prefixes
    line: int


class Apply(NamedTuple):
    """Calls `function(*arrange(*top))`, where `top` is the last `depth` values of the stack."""

    function: Callable[..., Any]
    depth: int
    arrange: Callable[..., tuple[Any, ...]] | None = None
    kept: int = 0  # how many of them stay
    pushes: bool = True


class JumpArg(NamedTuple):
    """The argument of an instruction that may jump."""

    target: int
    option: Any = None


class Handler(NamedTuple):
    """Takes the exceptions of the instructions from `start` to before `end`."""

    start: int
    end: int
    target: int
    depth: int
    lasti: bool


Steps = list[tuple[str, Any]]


def _apply(*fields: Any, **options: Any) -> Steps:
    return [("apply", Apply(*fields, **options))]


def _into(method: Callable[..., Any], below: int, count: int = 1) -> Steps:
    """Adds the top `count` values to the container that is `below` under them."""
    arrange = lambda target, *rest: (target, *rest[-count:])
    return _apply(method, below + count, arrange, kept=below, pushes=False)


def _callable(steps: Steps, is_called: Any = True) -> Steps:
    """A value that will be called has a NULL beside it, in place of a method's `self`."""
    null: Steps = [("null", None)] if VERSION >= 13 else [("null", None), ("swap", 2)]
    return steps + null if is_called else steps


def _binary(symbol: str) -> Steps:
    names = {
        "+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod",
        "**": "pow", "@": "matmul", "&": "and", "|": "or", "^": "xor", "<<": "lshift",
        ">>": "rshift", "<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne",
        "[]": "getitem",
    }  # fmt: skip
    return _apply(getattr(operator, f"__{names.get(symbol) or 'i' + names[symbol[:-1]]}__"), 2)


def _format(convert: Any, has_spec: bool) -> Steps:
    if convert is None:
        return _apply(format, 1 + has_spec)
    return _apply(primitives.converted, 1 + has_spec, lambda x, spec="": (x, convert, spec))


def _branch(instruction: dis.Instruction) -> Steps:
    test = instruction.opname.partition("_IF_")[2]
    return [("jump_if_none" if "NONE" in test else "branch", JumpArg(instruction.argval, test))]


def _pair(first: str, second: str) -> Callable[[Any], Steps]:
    return lambda x: [(first, x.arg >> 4), (second, x.arg & 15)]


def _intrinsic(instruction: dis.Instruction) -> Steps:
    known = {
        "INTRINSIC_UNARY_POSITIVE": _apply(operator.pos, 1),
        "INTRINSIC_LIST_TO_TUPLE": _apply(tuple, 1),
        "INTRINSIC_STOPITERATION_ERROR": [("generator_error", None)],
    }
    return known.get(instruction.argrepr, [("unknown", instruction.argrepr)])


def _table(dis: Any) -> dict[str, Steps | Callable[[Any], Steps]]:
    """What each opcode becomes. A key may name several."""
    p, op = primitives, operator
    return {
        "NOP RESUME NOT_TAKEN COPY_FREE_VARS": [("pop", 0)],
        "POP_TOP": [("pop", 1)],
        "END_FOR": [("pop", 2 if VERSION == 12 else 1)],
        "POP_ITER": [("pop", _ITERATOR_SLOTS)],
        "END_SEND": [("swap", 1 + _ITERATOR_SLOTS), ("pop", _ITERATOR_SLOTS)],
        "PUSH_NULL": [("null", None)],
        "COPY": lambda x: [("copy", x.arg)],
        "SWAP": lambda x: [("swap", x.arg)],
        # Variables
        "LOAD_CONST LOAD_SMALL_INT": lambda x: [("constant", x.argval)],
        "LOAD_COMMON_CONSTANT": lambda x: [("constant", _common(x.arg))],
        "LOAD_ASSERTION_ERROR": [("constant", AssertionError)],
        "LOAD_BUILD_CLASS": [("constant", sys.modules["builtins"].__build_class__)],
        "LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_BORROW LOAD_CLOSURE": lambda x: [("load", x.arg)],
        "LOAD_FAST_AND_CLEAR": lambda x: [("take", x.arg)],
        "STORE_FAST": lambda x: [("store", x.arg)],
        "DELETE_FAST": lambda x: [("load", x.arg), ("pop", 1), ("null", None), ("store", x.arg)],
        "LOAD_FAST_LOAD_FAST LOAD_FAST_BORROW_LOAD_FAST_BORROW": _pair("load", "load"),
        "STORE_FAST_LOAD_FAST": _pair("store", "load"),
        "STORE_FAST_STORE_FAST": _pair("store", "store"),
        "MAKE_CELL": lambda x: [("make_cell", x.arg)],
        "LOAD_DEREF": lambda x: [("load_cell", x.arg)],
        "STORE_DEREF": lambda x: [("store_cell", x.arg)],
        "DELETE_DEREF": lambda x: [("delete_cell", x.arg)],
        "LOAD_GLOBAL": lambda x: _callable([("load_global", x.argval)], x.arg & 1),
        "STORE_GLOBAL": lambda x: [("store_global", x.argval)],
        "IMPORT_NAME": lambda x: [("import_name", x.argval)],
        "IMPORT_FROM": lambda x: _apply(p.import_from, 1, lambda m: (m, x.argval), kept=1),
        # Attributes and items
        "LOAD_ATTR LOAD_METHOD": lambda x: _callable(
            _apply(getattr, 1, lambda owner: (owner, x.argval)),
            x.opname == "LOAD_METHOD" or (VERSION >= 12 and x.arg & 1),
        ),
        "LOAD_SUPER_ATTR": lambda x: _callable([("load_super", (x.argval, x.arg & 2))], x.arg & 1),
        "LOAD_SPECIAL": lambda x: _callable(_apply(p.special, 1, lambda y: (y, x.argrepr))),
        "STORE_ATTR": lambda x: _apply(setattr, 2, lambda y, to: (to, x.argval, y), pushes=False),
        "DELETE_ATTR": lambda x: _apply(delattr, 1, lambda y: (y, x.argval), pushes=False),
        "BINARY_SUBSCR": _binary("[]"),
        "STORE_SUBSCR": _apply(op.setitem, 3, lambda x, to, at: (to, at, x), pushes=False),
        "DELETE_SUBSCR": _apply(op.delitem, 2, pushes=False),
        "BINARY_SLICE": _apply(op.getitem, 3, lambda x, *ends: (x, slice(*ends))),
        "STORE_SLICE": _apply(op.setitem, 4, lambda x, y, *at: (y, slice(*at), x), pushes=False),
        # Operators
        "BINARY_OP": lambda x: _binary(x.argrepr),
        "COMPARE_OP": lambda x: _binary(x.argval),  # a conversion to bool is left to its reader
        "IS_OP": lambda x: _apply(op.is_not if x.arg else op.is_, 2),
        "CONTAINS_OP": lambda x: _apply(p.not_in if x.arg else op.contains, 2, lambda a, b: (b, a)),
        "UNARY_POSITIVE": _apply(op.pos, 1),
        "UNARY_NEGATIVE": _apply(op.neg, 1),
        "UNARY_INVERT": _apply(op.invert, 1),
        "UNARY_NOT": _apply(op.not_, 1),
        "TO_BOOL": _apply(bool, 1),
        "CALL_INTRINSIC_1": _intrinsic,
        # Building values
        "BUILD_TUPLE": lambda x: [("build", (tuple, x.arg))],
        "BUILD_LIST": lambda x: [("build", (list, x.arg))],
        "BUILD_SLICE": lambda x: [("build", (lambda parts: slice(*parts), x.arg))],
        "BUILD_SET": lambda x: _apply(set, x.arg, lambda *items: (items,)),
        "BUILD_MAP": lambda x: _apply(dict, 2 * x.arg, lambda *y: ([*zip(y[::2], y[1::2])],)),
        "BUILD_CONST_KEY_MAP": lambda x: _apply(dict, x.arg + 1, lambda *y: ([*zip(y[-1], y)],)),
        "BUILD_STRING": lambda x: _apply(str.join, x.arg, lambda *parts: ("", parts)),
        "LIST_TO_TUPLE": _apply(tuple, 1),
        "LIST_APPEND": lambda x: _into(list.append, x.arg),
        "LIST_EXTEND": lambda x: _into(list.extend, x.arg),
        "SET_ADD": lambda x: _into(set.add, x.arg),
        "SET_UPDATE": lambda x: _into(set.update, x.arg),
        "MAP_ADD": lambda x: _into(dict.__setitem__, x.arg, 2),
        "DICT_UPDATE": lambda x: _into(p.update, x.arg),
        "DICT_MERGE": lambda x: _into(p.merge, x.arg),
        "FORMAT_VALUE": lambda x: _format(*x.argval),
        "FORMAT_SIMPLE": _format(None, False),
        "FORMAT_WITH_SPEC": _format(None, True),
        "CONVERT_VALUE": lambda x: _apply(x.argval, 1),
        "UNPACK_SEQUENCE": lambda x: [("unpack", (x.arg, None))],
        "UNPACK_EX": lambda x: [("unpack", (x.arg & 255, x.arg >> 8))],
        # Functions
        "MAKE_FUNCTION": lambda x: [("make_function", x.arg or 0)],
        "SET_FUNCTION_ATTRIBUTE": lambda x: [("set_function_part", x.arg)],
        "CALL_KW": lambda x: [("call", (x.arg, None))],
        "CALL_FUNCTION_EX": lambda x: [("call_spread", VERSION >= 14 or bool(x.arg & 1))],
        "RETURN_VALUE": [("leave", None)],
        "RETURN_CONST": lambda x: [("constant", x.argval), ("leave", None)],
        "RETURN_GENERATOR": [("make_generator", None)],
        "YIELD_VALUE": [("suspend", None)],
        "SEND": lambda x: [("send", JumpArg(x.argval, _ITERATOR_SLOTS))],
        # Control
        "JUMP_FORWARD JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT": lambda x: [
            ("jump", JumpArg(x.argval))
        ],
        **dict.fromkeys([name for name in dis.opmap if "JUMP" in name and "_IF_" in name], _branch),
        "GET_ITER GET_YIELD_FROM_ITER": _apply(iter, 1) + [("null", None)] * (_ITERATOR_SLOTS - 1),
        "FOR_ITER": lambda x: [("advance", JumpArg(x.argval, _ITERATOR_SLOTS))],
        "GET_LEN": _apply(len, 1, kept=1),
        "MATCH_SEQUENCE": _apply(p.has_flag, 1, lambda x: (x, p.SEQUENCE), kept=1),
        "MATCH_MAPPING": _apply(p.has_flag, 1, lambda x: (x, p.MAPPING), kept=1),
        "MATCH_KEYS": _apply(p.match_keys, 2, kept=2),
        "MATCH_CLASS": lambda x: _apply(p.match_class, 3, lambda y, of, by: (y, of, x.arg, by)),
        # Exceptions
        "BEFORE_WITH": [("enter_with", None)],
        "WITH_EXCEPT_START": [("exit_with", 5 if VERSION >= 14 else 4)],
        "RAISE_VARARGS": lambda x: [("throw", x.arg)],
        "RERAISE": [("rethrow", None)],
        "PUSH_EXC_INFO": [("catch", None)],
        "POP_EXCEPT": [("end_catch", None)],
        "CHECK_EXC_MATCH": [("matches", None)],
    }


_OPCODES = {name: steps for names, steps in _table(dis).items() for name in names.split()}
_PREFIXES = ("EXTENDED_ARG", "KW_NAMES", "PRECALL")
_ENDS = ("leave", "throw", "rethrow", "jump")
_USES = ("load", "take", "make_cell", "load_cell", "store_cell", "delete_cell")
_LOOKUPS = {"locals", "vars", "eval", "exec", "breakpoint", "f_locals"}
_USES_SCOPE = ("load_global", "store_global", "import_name", "make_function")


@dataclass(eq=False)
class Code:
    """A code object, translated into the machine's instructions."""

    source: CodeType
    instructions: list[Instruction]
    handlers: list[Handler]

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The slots' names: the local variables, the other cells, and then the closure's."""
        code = self.source
        return (*dict.fromkeys(code.co_varnames + code.co_cellvars), *code.co_freevars)

    @cached_property
    def uses_scope(self) -> bool:
        return any(instruction.op in _USES_SCOPE for instruction in self.instructions)

    def handler(self, at: int) -> Handler | None:
        return next((x for x in self.handlers if x.start <= at < x.end), None)

    def needs_closing(self, at: int) -> bool:
        """Whether dropping a generator that has yielded here would run some of its code."""
        if (handler := self.handler(at)) is None:
            return self.instructions[at - 1].op == "send"
        return self.instructions[handler.target].op != "generator_error"

    @cached_property
    def loops(self) -> dict[int, int]:
        """The last instruction of each loop, by its first.

        A `while` loop may have its test both before it and at its end. A `continue` goes to the
        first of those, which begins no loop of its own.
        """
        ends: dict[int, int] = {}
        reached = [0]
        for at in reached:  # which leaves out exception handlers
            op, arg, *_ = self.instructions[at]
            following = [at + 1] * (op not in _ENDS) + (
                [arg.target] if type(arg) is JumpArg else []
            )
            reached += [x for x in following if x not in reached]
            is_back = type(arg) is JumpArg and arg.target <= at
            if is_back and self.instructions[arg.target].op == "loop":
                first = self.instructions[arg.target + 1]  # a `for` also has its ways out
                last = first.arg.target - 1 if first.op == "advance" else 0
                ends[arg.target] = max(at, last, ends.get(arg.target, 0))
        for start in sorted(ends, reverse=True):
            last = max(end for other, end in ends.items() if start <= other <= ends[start])
            if last > ends[start] and self.instructions[start + 1].op != "advance":
                del ends[start]
            else:
                ends[start] = last
        return ends

    def may_end_early(self, start: int) -> bool:
        """Whether the loop that begins at an instruction has a `break` or a `return`."""
        end = self.loops.get(start, len(self.instructions))
        body = self.instructions[start + 2 : end + 1]
        return any(
            x.op == "leave" or (type(x.arg) is JumpArg and not start <= x.arg.target <= end)
            for x in body
        )

    def is_live(self, slot: int, at: int) -> bool:
        """Whether a slot may be read, from this instruction on, before it is set again."""
        return bool(self._liveness[at] >> slot & 1) or self.names[slot] in self._looked_up

    @cached_property
    def _looked_up(self) -> set[str]:
        """Variables that may be found by name, as in `numexpr.evaluate("a + b")`."""
        texts = [x.arg for x in self.instructions if x.op == "constant" and type(x.arg) is str]
        is_open = not _LOOKUPS.isdisjoint(self.source.co_names)
        return set(self.names if is_open else re.findall(r"\w+", " ".join(texts)))

    @cached_property
    def _liveness(self) -> list[int]:
        """For each instruction, a bit for each slot that may be read before it is set again."""
        live, before = [0] * (len(self.instructions) + 1), None
        steps = [(at, x.op, x.arg, self.handler(at)) for at, x in enumerate(self.instructions)]
        while live != before:
            before = live.copy()
            for at, op, arg, handler in reversed(steps):
                bits = 0 if op in _ENDS else live[at + 1] & ~(1 << arg if op == "store" else 0)
                bits |= -1 if op == "unknown" else 1 << arg if op in _USES else 0
                bits |= live[arg.target] if type(arg) is JumpArg else 0
                live[at] = bits | (live[handler.target] if handler else 0)
        return live


_decoded: LRUCache[int, Code] = LRUCache(4096)


def decode(code: CodeType) -> Code | None:
    """Translate a code object. None if the machine can't run it."""
    if not IS_SUPPORTED or code.co_flags & _ASYNCHRONOUS:
        return None
    if (known := _decoded.get(id(code))) is None:
        known = _decoded[id(code)] = _translate(code)
    return known


def _common(number: int) -> Any:
    """CPython writes out the loop of `any(...)` if the name is the builtin. Here it never is."""
    value = dis._common_constants[number]  # type: ignore[attr-defined]
    return NotImplemented if value in (all, any, list) else value


def _translate(code: CodeType) -> Code:
    bytecode: Any = dis.Bytecode(code)
    instructions: list[Instruction] = []
    places: dict[int, int] = {}  # by offset
    offset, keywords = None, ()
    headers = {x.argval for x in bytecode if "BACKWARD" in x.opname and "INTERRUPT" not in x.opname}
    for x in bytecode:
        places[x.offset] = len(instructions)
        if x.offset in headers:
            line = x.positions.lineno or code.co_firstlineno
            instructions.append(Instruction("loop", None, x.offset, line))
        offset = x.offset if offset is None else offset
        if x.opname == "KW_NAMES":
            keywords = code.co_consts[x.arg]
        if x.opname in _PREFIXES:
            continue
        steps = [("call", (x.arg, keywords))] if x.opname == "CALL" else _OPCODES.get(x.opname)
        steps = steps(x) if callable(steps) else steps or [("unknown", x.opname)]
        line = x.positions.lineno or code.co_firstlineno
        instructions += [Instruction(op, arg, offset, line) for op, arg in steps]
        offset, keywords = None, ()
    for at, x in enumerate(instructions):
        if type(x.arg) is JumpArg:
            instructions[at] = x._replace(arg=x.arg._replace(target=places[x.arg.target]))
    handlers = [
        Handler(places[start], places.get(end, len(instructions)), places[target], depth, lasti)
        for start, end, target, depth, lasti in bytecode.exception_entries
    ]
    return Code(code, instructions, handlers)
