"""A result that shows as text in a terminal, and as a table in a notebook."""

import html
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, repr=False)
class Table:
    """`rows` are dicts with the same keys. `notes` are lines below them."""

    rows: Sequence[dict[str, Any]]
    notes: Sequence[str] = ()

    def _cells(self) -> list[list[str]]:
        def text(value: Any) -> str:
            return (
                f"{value:,}" if isinstance(value, int) else f"{value:.3f}" if isinstance(value, float) else str(value)
            )

        return [list(self.rows[0]), *([text(value) for value in row.values()] for row in self.rows)]

    def _is_numeric(self) -> list[bool]:
        return [isinstance(value, int | float) for value in self.rows[0].values()]

    def __repr__(self) -> str:
        cells = self._cells()
        formats = [
            f"{'>' if numeric else '<'}{max(map(len, column))}"
            for numeric, column in zip(self._is_numeric(), zip(*cells))
        ]
        return "\n".join([*("  ".join(map(format, row, formats)).rstrip() for row in cells), *self.notes])

    def _repr_html_(self) -> str:
        def line(row: list[str], tag: str) -> str:
            sides = ("right" if numeric else "left" for numeric in self._is_numeric())
            return (
                "<tr>"
                + "".join(
                    f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>' for cell, side in zip(row, sides)
                )
                + "</tr>"
            )

        header, *body = self._cells()
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        return f"<table>{line(header, 'th')}{''.join(line(row, 'td') for row in body)}</table>{notes}"
