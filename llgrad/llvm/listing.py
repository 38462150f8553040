"""The lines of one LLVM function while it is written: its names and its basic blocks."""

from collections.abc import Iterable


class Listing:
    def __init__(self, block: str) -> None:
        self.lines = [f"{block}:"]
        self.block = block  # the one being written
        self.homes: dict[str, int] = {}  # for each name, the line after which it can be used
        self._derived: dict[str, str] = {}  # names, by their instruction
        self._shared: dict[str, str] = {}  # the same, within this block
        self._count = 0

    def text(self) -> str:
        return "\n".join(line if ":" in line else "  " + line for line in self.lines)

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def emit(self, text: str) -> str:
        name = self.fresh("%v")
        self.homes[name] = len(self.lines)
        self.lines.append(f"{name} = {text}")
        return name

    def share(self, text: str) -> str:
        """Emit a pure instruction, unless this block has it already."""
        if text not in self._shared:
            self._shared[text] = self.emit(text)
        return self._shared[text]

    def beside(self, source: str, text: str) -> str:
        """Emit an instruction where its one operand was made, so that every use can share it."""
        if text not in self._derived:
            name = self._derived[text] = self.fresh("%v")
            home = self.homes[name] = self.homes.get(source, 0)
            self.lines[home] += f"\n  {name} = {text}"
        return self._derived[text]

    def phis(self, texts: Iterable[str]) -> list[str]:
        names = [self.emit(text) for text in texts]
        self.homes.update(dict.fromkeys(names, len(self.lines) - 1))
        return names

    def start(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self.block, self._shared = block, {}

    def branch(self, condition: str, hint: str = "") -> str:
        """Start a block that runs if `condition` holds. Returns the label to `join` after it."""
        then, after = self.fresh("then"), self.fresh("after")
        self.lines.append(f"br i1 {condition}, label %{then}, label %{after}{hint}")
        self.start(then)
        return after

    def join(self, block: str) -> None:
        self.lines.append(f"br label %{block}")
        self.start(block)
