"""Reading and changing any mutable Python object as a table: items, attributes or a cell."""

from collections import deque
from types import CellType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from llgrad.trace.transformed import Transformed

_MISSING = object()


def _slots(kind: type) -> dict[str, Any]:
    members = [
        item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items()
    ]
    return {name: x for name, x in members if type(x) is MemberDescriptorType}


def contents(holder: Any) -> dict[Any, Any]:
    """What any mutable thing holds, as a table."""
    kind = type(holder)
    if issubclass(kind, dict):
        return dict(holder)
    if kind is list or kind is deque:
        return dict(enumerate(holder))
    if kind is set:
        return dict.fromkeys(holder)
    if kind is CellType:
        try:
            return {0: holder.cell_contents}
        except ValueError:
            return {}
    if issubclass(kind, type):
        fixed = (GetSetDescriptorType, MemberDescriptorType)
        return {
            key: x
            for key, x in vars(holder).items()
            if type(x) not in fixed and key not in ("_abc_impl", "__slotnames__")
        }
    found = dict(vars(holder)) if kind.__dictoffset__ else {}
    if not issubclass(kind, Transformed):
        for name, slot in _slots(kind).items():
            try:
                found[name] = slot.__get__(holder)
            except AttributeError:
                continue
    return found


def update(holder: Any, old: dict[Any, Any], new: dict[Any, Any]) -> None:
    """Change what `contents` gives from `old` to `new`."""
    kind = type(holder)
    changed = {key: x for key, x in new.items() if old.get(key, _MISSING) is not x}
    gone = [key for key in old if key not in new]
    if kind in (list, deque, set):
        if kind is list and not gone:
            for place, item in changed.items():
                holder[place : place + 1] = [item]
        elif changed or gone:
            holder.clear()
            (holder.update(new) if kind is set else holder.extend(new.values()))
    elif kind is CellType:
        if new:
            holder.cell_contents = new[0]
        elif old:
            del holder.cell_contents
    elif issubclass(kind, type):
        for key, item in changed.items():
            setattr(holder, key, item)
        for key in gone:
            delattr(holder, key)
    else:
        slots = {} if issubclass(kind, dict) else _slots(kind)
        table = holder if issubclass(kind, dict) else vars(holder) if kind.__dictoffset__ else {}
        for key in gone:
            slots[key].__delete__(holder) if key in slots else table.pop(key)
        for key, item in changed.items():
            slots[key].__set__(holder, item) if key in slots else table.__setitem__(key, item)
        if table is holder and "__builtins__" not in old and list(table) != list(new):
            for key in new:
                table[key] = table.pop(key)
