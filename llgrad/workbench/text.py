"""Numbers and tables, as reports show them."""

from collections.abc import Sequence
from html import escape


def milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:.4f}"


def billions(amount: float, seconds: float) -> str:
    """A rate, as in GB/s."""
    return f"{amount / seconds / 1e9:.1f}" if amount and seconds else ""


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def printable(text: str) -> str:
    """A user's text, with no character that a terminal or a browser would obey."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def table(rows: Sequence[Sequence[str]], words: int) -> str:
    """The first row is the header. Columns after the first `words` hold numbers."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    aligned = [
        [x.ljust(n) if at < words else x.rjust(n) for at, (x, n) in enumerate(zip(row, widths))]
        for row in rows
    ]
    return "\n".join("  ".join(row).rstrip() for row in aligned)


def html_table(rows: Sequence[Sequence[str]], words: int) -> str:
    def line(row: Sequence[str], tag: str) -> str:
        sides = ["left" if at < words else "right" for at in range(len(row))]
        cells = [f'<{tag} style="text-align:{s}">{escape(x)}</{tag}>' for x, s in zip(row, sides)]
        return f"<tr>{''.join(cells)}</tr>"

    return f"<table>{line(rows[0], 'th')}{''.join(line(row, 'td') for row in rows[1:])}</table>"
