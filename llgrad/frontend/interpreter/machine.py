"""The bytecode interpreter, or *machine*, which runs frames an instruction at a time.

An instruction changes its frame only once its calls have returned. So after a `Break` the frame is
as it was, and another machine, or CPython, can run the same instruction.
"""

from collections.abc import Callable, Mapping, Sequence
from types import CellType, FunctionType, TracebackType
from typing import Any, Protocol

from llgrad.engine.unseen import unseen
from llgrad.frontend.interpreter import primitives
from llgrad.frontend.interpreter.bytecode import VERSION, Apply, JumpArg
from llgrad.frontend.interpreter.frames import NULL, Frame, Unread
from llgrad.frontend.interpreter.primitives import MISSING
from llgrad.frontend.stops import Break, GiveUp, Raised

NO_KEYWORDS: Mapping[str, Any] = {}
MAX_FRAMES = 200  # deeper recursion is CPython's to run, or to refuse

_FUNCTION_PARTS = {1: "__defaults__", 2: "__kwdefaults__", 4: "__annotations__", 16: "__annotate__"}
_CLOSURE = 8
# The traceback that an `__exit__` gets. It can be compared with None, and any other use breaks.
_TRACEBACK = TracebackType(None, (None for _ in ()).gi_frame, 0, 0)  # type: ignore[attr-defined]


class Objects(Protocol):
    """What the machine calls to perform each operation: a tracer, or a `Run` on real objects."""

    catches: bool  # whether the machine runs exception handlers itself

    def call(
        self,
        function: Any,
        args: Sequence[Any],
        keywords: Mapping[str, Any] = NO_KEYWORDS,
        tail: bool = False,
    ) -> Any:
        """Perform a call. With `tail`, the result may be a `Frame`, which the machine then runs."""

    def repeat(self) -> None:
        """A loop has just gone back to its start."""


class Generator:
    """A generator that the machine runs, in place of CPython's own."""

    def __init__(self, machine: "Machine", frame: Frame) -> None:
        self.machine, self.frame = machine, frame
        self.made = machine.mark
        self.is_started = self.is_finished = False
        self.resumed = 0  # how often it has been resumed
        self.may_be_unfinished = False  # if a routine's loop has run it, and data can end that

    def __iter__(self) -> "Generator":
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: Any) -> Any:
        machine, frame = self.machine, self.frame
        if self.is_finished:
            raise StopIteration
        if frame in machine.frames or not (self.is_started or value is None):
            raise GiveUp("it misuses a generator")
        handled, self.is_started, self.is_finished = machine.handled, True, True
        frame.stack.append(value)
        self.resumed += 1
        try:
            result = machine.run_nested(frame)
        except Raised as raised:
            if isinstance(raised.error, StopIteration):
                raise GiveUp("a generator raises StopIteration") from None
            raise
        if frame.code.instructions[frame.begun].op != "suspend":
            raise StopIteration(result)
        if machine.handled is not handled:
            raise GiveUp("a generator yields while it handles an exception")
        self.is_finished = False
        return result

    @property
    def needs_closing(self) -> bool:
        """Whether dropping it would run some of its code."""
        return not self.is_finished and self.frame.code.needs_closing(self.frame.begun)


@unseen
class Machine:
    """Runs a stack of frames.

    It moves values itself, and leaves every operation to its `Objects`.
    """

    instructions: dict[str, Any]  # its methods, by name

    def __init_subclass__(cls) -> None:
        cls.instructions = {**cls.instructions, **vars(cls)}

    def __init__(self, objects: Objects, frames: list[Frame]) -> None:
        self.objects, self.frames = objects, frames
        self.handled: BaseException | None = None  # the exception of the innermost `except` block
        self.generators: list[Generator] = []
        self.steps = 0
        # The step count of the latest instruction outside any nested frame. A break resumes there.
        self.mark = 0
        self.stop: tuple[int, Break | GiveUp] | None = None  # a mark, and what to raise there

    def run_nested(self, frame: Frame) -> Any:
        """Run a frame whose caller is the interpreter's own code, such as a property's getter."""
        self.frames.append(frame)
        return self.run(len(self.frames) - 1, is_nested=True)

    def run(self, floor: int = 0, is_nested: bool = False) -> Any:
        """Go on until only `floor` frames are left. Gives what the last one returns or yields."""
        frames, instructions = self.frames, self.instructions
        while True:
            frame = frames[-1]
            op, arg, _, _ = frame.code.instructions[frame.at]
            frame.begun = frame.at
            frame.at += 1
            self.steps += 1
            if not is_nested:
                self.mark = self.steps
                if self.stop is not None and self.stop[0] == self.steps:
                    raise self.stop[1]
            try:
                if not instructions[op](self, frame, arg):
                    continue
            except Raised as raised:
                if not self.objects.catches:
                    raise
                while not frames[-1].catch(raised.error):
                    raised.frames.append(frames.pop())
                    if len(frames) == floor:
                        raise
                continue
            frames.pop()
            if len(frames) == floor:
                return frame.stack.pop()
            frames[-1].stack.append(frame.stack.pop())

    def _top(self, frame: Frame, count: int) -> list[Any]:
        values = frame.stack[len(frame.stack) - count :]
        for at, value in enumerate(values):
            if type(value) is Unread:
                values[at] = value.read(value.expression, value.value)
        return values

    def _slot(self, frame: Frame, slot: int) -> Any:
        value = frame.slots[slot]
        return value.read(value.expression, value.value) if type(value) is Unread else value

    def _unbound(self, frame: Frame, slot: int) -> GiveUp:
        return GiveUp(f"the variable {frame.code.names[slot]} has no value")

    def _go(self, frame: Frame, target: int) -> None:
        is_loop, frame.at = target < frame.at, target
        if is_loop:
            self.objects.repeat()

    # The instructions. One gives True to leave its frame, with the result on top of the stack.

    def unknown(self, frame: Frame, name: str) -> None:
        raise GiveUp(f"it uses the instruction {name}")

    def pop(self, frame: Frame, count: int) -> None:
        for value in frame.stack[len(frame.stack) - count :]:
            _require_no_finalizer(value)
        del frame.stack[len(frame.stack) - count :]

    def null(self, frame: Frame, _: None) -> None:
        frame.stack.append(NULL)

    def constant(self, frame: Frame, value: Any) -> None:
        frame.stack.append(value)

    def copy(self, frame: Frame, depth: int) -> None:
        frame.stack.append(frame.stack[-depth])

    def swap(self, frame: Frame, depth: int) -> None:
        stack = frame.stack
        stack[-1], stack[-depth] = stack[-depth], stack[-1]

    def apply(self, frame: Frame, how: Apply) -> None:
        function, depth, arrange, kept, pushes = how
        top = self._top(frame, depth)
        result = self.objects.call(function, top if arrange is None else arrange(*top))
        frame.stack[len(frame.stack) - depth + kept :] = (result,) if pushes else ()

    def build(self, frame: Frame, how: tuple[Callable[[list[Any]], Any], int]) -> None:
        make, count = how
        frame.stack[len(frame.stack) - count :] = (make(self._top(frame, count)),)

    def unpack(self, frame: Frame, counts: tuple[int, int | None]) -> None:
        (before, after), (items,) = counts, self._top(frame, 1)
        if self.objects.catches and type(items) is not tuple:
            items = self.objects.call(
                primitives.take, (items, None if after is not None else before + 1)
            )
        try:
            frame.stack[-1:] = primitives.unpacker(before, after)(items)[::-1]
        except Exception as error:
            raise Raised(error) from None

    def load(self, frame: Frame, slot: int) -> None:
        if (value := frame.slots[slot]) is NULL:
            error = f"cannot access local variable {frame.code.names[slot]!r} where it is not"
            raise Raised(UnboundLocalError(f"{error} associated with a value"))
        frame.stack.append(value)

    def take(self, frame: Frame, slot: int) -> None:
        frame.stack.append(frame.slots[slot])
        frame.slots[slot] = NULL

    def store(self, frame: Frame, slot: int) -> None:
        _require_no_finalizer(frame.slots[slot])
        frame.slots[slot] = frame.stack.pop()

    def make_cell(self, frame: Frame, slot: int) -> None:
        value = self._slot(frame, slot)
        frame.slots[slot] = CellType() if value is NULL else CellType(value)

    def load_cell(self, frame: Frame, slot: int) -> None:
        value = self.objects.call(primitives.load_cell, (self._slot(frame, slot),))
        if value is MISSING:
            raise self._unbound(frame, slot)
        frame.stack.append(value)

    def store_cell(self, frame: Frame, slot: int) -> None:
        self.objects.call(setattr, (self._slot(frame, slot), "cell_contents", *self._top(frame, 1)))
        frame.stack.pop()

    def delete_cell(self, frame: Frame, slot: int) -> None:
        if self.objects.call(primitives.load_cell, (cell := self._slot(frame, slot),)) is MISSING:
            raise self._unbound(frame, slot)
        self.objects.call(delattr, (cell, "cell_contents"))

    def load_global(self, frame: Frame, name: str) -> None:
        frame.stack.append(self.objects.call(primitives.load_global, (frame.scope, name)))

    def store_global(self, frame: Frame, name: str) -> None:
        self.objects.call(primitives.store_global, (frame.scope, name, *self._top(frame, 1)))
        frame.stack.pop()

    def import_name(self, frame: Frame, name: str) -> None:
        level, names = self._top(frame, 2)
        frame.stack[-2:] = (self.objects.call(__import__, (name, frame.scope, None, names, level)),)

    def load_super(self, frame: Frame, how: tuple[str, int]) -> None:
        (name, has_arguments), (function, *args) = how, self._top(frame, 3)
        found = self.objects.call(function, args if has_arguments or function is super else ())
        frame.stack[-3:] = (self.objects.call(getattr, (found, name)),)

    def make_function(self, frame: Frame, flags: int) -> None:
        *parts, code = self._top(frame, 1 + flags.bit_count())
        closure = tuple([CellType() for _ in code.co_freevars])
        function = FunctionType(code, frame.scope, closure=closure)
        for flag in (_CLOSURE, 4, 2, 1):
            if flags & flag:
                function = _with_part(function, flag, parts.pop())
        frame.stack[-1 - flags.bit_count() :] = (function,)

    def set_function_part(self, frame: Frame, flag: int) -> None:
        part, function = self._top(frame, 2)
        frame.stack[-2:] = (_with_part(function, flag, part),)

    def call(self, frame: Frame, how: tuple[int, tuple[str, ...] | None]) -> None:
        count, names = how
        depth = count + 2 + (names is None)
        top = self._top(frame, depth)
        names = top.pop() if names is None else names
        function, *args = [value for value in top if value is not NULL]
        split = len(args) - len(names)
        self._call(frame, depth, function, args[:split], dict(zip(names, args[split:])))

    def call_spread(self, frame: Frame, has_keywords: bool) -> None:
        depth = 3 + has_keywords
        first, second, args, keywords = (*self._top(frame, depth), NULL)[:4]
        if type(args) is not tuple:
            args = frame.stack[2 - depth] = self.objects.call(tuple, (args,))
        keywords = NO_KEYWORDS if keywords is NULL else self.objects.call(dict, (keywords,))
        self._call(frame, depth, second if first is NULL else first, args, keywords)

    def _call(
        self, frame: Frame, depth: int, function: Any, args: Any, keywords: Mapping[str, Any]
    ) -> None:
        if function is super and not args and "__class__" in (names := frame.code.names):
            cells = frame.code.source.co_cellvars + frame.code.source.co_freevars
            args = [self._slot(frame, at) for at in (names.index("__class__"), 0)]
            for at in (0, 1) if names[0] in cells else (0,):
                args[at] = self.objects.call(primitives.load_cell, (args[at],))
        result = self.objects.call(function, args, keywords, True)
        del frame.stack[-depth:]
        if type(result) is not Frame:
            frame.stack.append(result)
        elif len(self.frames) < MAX_FRAMES:
            self.frames.append(result)
        else:
            raise GiveUp("it recurses too deeply")

    def leave(self, frame: Frame, _: None) -> bool:
        return True

    def suspend(self, frame: Frame, _: None) -> bool:
        return True

    def make_generator(self, frame: Frame, _: None) -> bool:
        if not self.objects.catches:
            raise GiveUp("it starts a generator")
        self.generators.append(generator := Generator(self, frame))
        frame.stack.append(generator)
        return True

    def send(self, frame: Frame, jump: JumpArg) -> None:
        receiver, *_, value = self._top(frame, 1 + jump.option)
        call = self.objects.call
        try:
            if value is None:
                frame.stack[-1] = call(next, (receiver,))
            else:
                frame.stack[-1] = call(call(getattr, (receiver, "send")), (value,))
        except Raised as raised:
            if not isinstance(raised.error, StopIteration):
                raise
            frame.stack[-1 if VERSION >= 12 else -2 :] = (raised.error.value,)
            frame.at = jump.target

    def loop(self, frame: Frame, _: None) -> None:
        """Each turn of a loop starts here."""

    def jump(self, frame: Frame, jump: JumpArg) -> None:
        self._go(frame, jump.target)

    def branch(self, frame: Frame, jump: JumpArg) -> None:
        (value,) = self._top(frame, 1)
        self.decide(
            frame, jump, value if type(value) is bool else self.objects.call(bool, (value,))
        )

    def decide(self, frame: Frame, jump: JumpArg, truth: bool) -> None:
        jumps = truth is jump.option.startswith("TRUE")
        if not (jumps and jump.option.endswith("OR_POP")):
            frame.stack.pop()
        if jumps:
            self._go(frame, jump.target)

    def jump_if_none(self, frame: Frame, jump: JumpArg) -> None:
        is_none = self._top(frame, 1)[0] is None
        frame.stack.pop()
        if is_none is (jump.option == "NONE"):
            self._go(frame, jump.target)

    def advance(self, frame: Frame, jump: JumpArg) -> None:
        item = self.objects.call(next, (self._top(frame, jump.option)[0], NULL))
        if item is not NULL:
            frame.stack.append(item)
            return
        frame.at = jump.target
        if VERSION >= 12:  # which has instructions there to drop an item and the iterator
            frame.stack.append(None)
        else:
            frame.stack.pop()

    def enter_with(self, frame: Frame, _: None) -> None:
        (manager,), call = self._top(frame, 1), self.objects.call
        enter, leave = (call(primitives.special, (manager, x)) for x in ("__enter__", "__exit__"))
        frame.stack[-1:] = leave, call(enter, ())

    def exit_with(self, frame: Frame, depth: int) -> None:
        leave, *_, error = self._top(frame, depth)
        frame.stack.append(self.objects.call(leave, (type(error), error, _TRACEBACK)))

    def throw(self, frame: Frame, count: int) -> None:
        error, *cause = self._top(frame, count) if count else [self.handled]
        if not self.objects.catches:
            raise GiveUp("it raises an exception")
        error = self._exception(error)
        if cause:
            given = None if cause[0] is None else self._exception(cause[0])
            self.objects.call(primitives.set_cause, (error, given))
        raise Raised(error)

    def _exception(self, value: Any) -> Any:
        """The instance for an operand of `raise`, which may be a class."""
        if issubclass(type(value), type):
            value = self.objects.call(value, ())
        if not issubclass(type(value), BaseException):
            raise GiveUp("it raises an exception")
        return value

    def rethrow(self, frame: Frame, _: None) -> None:
        raise Raised(frame.stack[-1])

    def generator_error(self, frame: Frame, _: None) -> None:
        """A generator's outermost handler.

        It does nothing, since `Generator.send` does that work.
        """

    def catch(self, frame: Frame, _: None) -> None:
        frame.stack.insert(-1, self.handled)
        self.handled = frame.stack[-1]

    def end_catch(self, frame: Frame, _: None) -> None:
        self.handled = frame.stack.pop()

    def matches(self, frame: Frame, _: None) -> None:
        error, kinds = self._top(frame, 2)
        kinds = kinds if type(kinds) is tuple else (kinds,)
        if not all(issubclass(type(x), type) and issubclass(x, BaseException) for x in kinds):
            raise GiveUp("it catches something that is no exception")
        frame.stack[-1] = any(kind in type(error).__mro__ for kind in kinds)


Machine.instructions = dict(vars(Machine))


def _require_no_finalizer(value: Any) -> None:
    """Break if a frame drops a value from before the stretch that has a `__del__`, such as
    a file."""
    if type(value) is Unread and hasattr(kind := type(value.value), "__del__"):
        raise Break(f"it drops a {kind.__name__}")


def _with_part(function: Any, flag: int, part: Any) -> Any:
    if flag == _CLOSURE:  # it comes first, and can't be set
        return FunctionType(function.__code__, function.__globals__, closure=part)
    name = _FUNCTION_PARTS[flag]
    setattr(function, name, dict(zip(part[::2], part[1::2])) if name == "__annotations__" else part)
    return function
