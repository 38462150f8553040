"""The memory that holds gradients in the backward pass: a *shadow* for each active block.

A loop may carry an array into its next iteration, so several arrays from one allocation can be
alive at once. Each then gets one of a few shadows, whose number travels with its pointer. Reversing
a store leaves a zero, so the next array to use a shadow finds it clear.
"""

from functools import reduce

from llgrad.ir.dtype import INT32, INT64, POINTER
from llgrad.ir.index import as_value
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import FALSE, TRUE, UOp, const
from llgrad.lower.control import routine as ir
from llgrad.lower.control.builder import MAX_EXTENT, either
from llgrad.lower.control.memory import Block, Element
from llgrad.transforms.loops.region import ActiveRegion, pointer_of, with_companions, zeroed
from llgrad.transforms.loops.scopes import NoteUpdate, Scope
from llgrad.transforms.loops.turns import Iteration


class Shadows:
    def __init__(self, region: ActiveRegion) -> None:
        self._region, self._builder = region, region.builder
        self._dtypes, self._borrowed = region.float_dtypes(), region.borrowed()
        self._rivals: dict[UOp, list[UOp]] = {}  # the carries that may hold an earlier array
        self._find_rivals(region.body, [])
        self._numbers: dict[UOp, range] = {}  # of each origin's shadows
        for origin in self._dtypes:
            first = sum(map(len, self._numbers.values()))
            self._numbers[origin] = range(first, first + 1 + len(self._rivals.get(origin, ())))
        self._which: dict[UOp, UOp] = {}
        is_choice = lambda x: x.dtype == POINTER and len(self._choices(x)) > 1
        body = with_companions(region.body, is_choice, self._number, lambda _: [])
        self.root = Scope(region, body, None, None)
        self._homes = self._find_homes()

    def _find_rivals(self, body: list[ir.Statement], carries: list[UOp]) -> None:
        for x in body:
            if isinstance(x, ir.Allocate):
                origin = x.block.pointer
                self._rivals[origin] = [y for y in carries if origin in self._region.origins(y)]
            elif isinstance(x, ir.Loop):
                self._find_rivals(x.body, carries + [y for y in x.carries if y.dtype == POINTER])

    def _choices(self, pointer: UOp) -> list[int]:
        origins = self._region.origins(pointer) if pointer in self._region.active else []
        return [number for origin in origins for number in self._numbers.get(origin, ())]

    def _number(self, pointer: UOp) -> UOp:
        """Which shadow a pointer has. A new array takes the first that no earlier one still has."""
        if pointer not in self._which:
            first, *others = self._choices(pointer) or [-1]
            chosen = const(first, INT32)
            if pointer in self._rivals:
                for number in others:
                    tests = [chosen.eq(self._number(x)) for x in self._rivals[pointer]]
                    chosen = reduce(either, tests, FALSE).where(number, chosen)
            elif others:
                chosen = self._builder.inserted(pointer.arg.number, INT32)
            self._which[pointer] = chosen
        return self._which[pointer]

    def _find_homes(self) -> dict[Scope, dict[UOp, Size]]:
        """The shadows that each scope allocates, with their sizes.

        A shadow lives in the outermost body that its array reaches.
        """
        homes: dict[UOp, Scope] = {}
        demands: dict[UOp, list[tuple[Scope, int, Size]]] = {origin: [] for origin in self._dtypes}
        for scope in self.root.nested():
            for pointer, place in scope.places.items():
                is_held = pointer.dtype == POINTER and pointer not in self._region.headers
                for origin in self._region.origins(pointer) if is_held and place >= 0 else ():
                    homes[origin] = scope
            for place, x in enumerate(scope.body):
                if isinstance(x, ir.Allocate | ir.Reserve) and x.nbytes is not None:
                    block = x.block if isinstance(x, ir.Allocate) else x.header
                    for origin in self._region.origins(block.pointer):
                        demands.get(origin, []).append((scope, place, x.nbytes))
        found: dict[Scope, dict[UOp, Size]] = {scope: {} for scope in self.root.nested()}
        for origin in [x for x in self._dtypes if x in self._rivals]:
            found[homes[origin]][origin] = self._size(origin, homes[origin], demands[origin])
        return found

    def _size(self, origin: UOp, home: Scope, demands: list[tuple[Scope, int, Size]]) -> Size:
        if (nbytes := self._region.blocks[origin].nbytes) is not None:
            ((scope, place, _),) = demands
            around = scope.around()[: scope.around().index(home)]
            is_made = scope.is_reached(place) and all(x.is_always_run for x in around)
            is_known = scope is home or ir.newest(nbytes) < self._region.number
            if ir.is_small(nbytes) or (is_made and is_known):
                return nbytes
        most = home.note(INT64, NoteUpdate(home, 0, const(0, INT64)))
        for scope, place, nbytes in demands:
            home.notes[most].append(NoteUpdate(scope, place, most.apply(Op.MAX, as_value(nbytes))))
        return self._builder.atom(most, 0, 8 * MAX_EXTENT, ir.STACK_BYTES)

    # The backward pass

    def start(self, turn: Iteration, given: dict[UOp, Block]) -> None:
        """Allocate the shadows that live in an iteration's body, except those that are `given`."""
        region, builder, sizes = self._region, self._builder, self._homes[turn.scope]
        if turn.parent is None:
            sizes = sizes | {x: region.blocks[x].nbytes or 0 for x in self._borrowed}
        for origin in self._dtypes:
            if origin in given:
                turn.shadows[self._numbers[origin][0]] = given[origin]
            for number in self._numbers[origin] if origin in sizes and origin not in given else ():
                is_read = origin not in self._borrowed or turn.scope.may_write(origin)
                size, dtypes = turn.size(sizes[origin]), self._dtypes[origin] if is_read else ()
                zeros = map(region.zero, dtypes)
                turn.shadows[number] = zeroed(builder, builder.temporary(POINTER), size, zeros)

    def element(self, turn: Iteration, access: ir.Access) -> Element:
        """The shadow of the element that a statement loads or stores."""
        return turn.element(access.element, self._block(turn, pointer_of(access)))

    def _block(self, turn: Iteration, pointer: UOp) -> Block:
        while turn.parent is not None and pointer not in turn.scope.places:
            turn = turn.parent
        if pointer in self._region.headers:
            return self._block(turn, self._region.headers[pointer])
        known = {k: x for outer in turn.around() for k, x in outer.shadows.items()}
        if len(choices := self._choices(pointer)) == 1:
            return known[choices[0]]
        if pointer not in turn.chosen:
            number, label = turn.value(self._number(pointer)), ir.Label()
            label.parameters.append(turn.temporary(POINTER))
            for k in choices:
                condition = TRUE if k == choices[-1] else number.eq(k)
                turn.out.append(ir.Jump(condition, label, [known[k].pointer]))
            turn.out.append(label)
            block = self._builder.block(label.parameters[0], *map(known.__getitem__, choices))
            others = [pair for outer in turn.around() for pair in outer.chosen.items()]
            for other, shadow in others:
                if not self._region.may_overlap(pointer, other):
                    block.apart.append(shadow)
                    shadow.apart.append(block)
            turn.chosen[pointer] = block
        return turn.chosen[pointer]
