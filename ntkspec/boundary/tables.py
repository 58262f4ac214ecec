"""Tables that show themselves in a terminal and in a notebook."""

import html
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

SPREAD_ROWS = 12


def _text(cell: object) -> str:
    if cell is None:
        return "–"
    if isinstance(cell, numbers.Real) and not isinstance(cell, numbers.Integral):
        return f"{float(cell):.4g}"
    return str(cell)


@dataclass(frozen=True, repr=False)
class Table:
    """A title, column names and rows. `str` gives aligned text, and `html` escaped markup."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    note: str = ""  # a line beneath the rows

    @classmethod
    def of_columns(
        cls, title: str, columns: Mapping[str, np.ndarray], note: str = "", also: Sequence[int] = ()
    ) -> "Table":
        """A few evenly spread rows of long columns, and `also` those with these indices."""
        count = len(next(iter(columns.values())))
        spread = np.linspace(0, count - 1, min(count, SPREAD_ROWS)).round()
        shown = np.union1d(spread, also).astype(int)
        rows = list(zip(*(column[shown].tolist() for column in columns.values()), strict=True))
        return cls(title, list(columns), rows, note)

    def abridged(self, most: int = 16) -> "Table":
        """The table with its middle rows left out, if it has more than `most`."""
        if len(self.rows) <= most:
            return self
        rows = [*self.rows[: most - 4], ["…"] * len(self.columns), *self.rows[-3:]]
        return Table(self.title, self.columns, rows, self.note)

    def __repr__(self) -> str:
        cells = [list(self.columns), *([_text(cell) for cell in row] for row in self.rows)]
        columns = list(zip(*cells, strict=True))
        widths = [max(map(len, column)) for column in columns]
        prose = [all(cell[:1].isalpha() for cell in column) for column in columns]
        lines = [
            "  ".join(
                cell.ljust(width) if left else cell.rjust(width)
                for cell, width, left in zip(row, widths, prose, strict=True)
            ).rstrip()
            for row in cells
        ]
        return "\n".join([self.title, *lines, *self.note.splitlines()])

    def html(self) -> str:
        """The table as HTML."""

        def row(tag: str, cells: Sequence[object]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(_text(c))}</{tag}>' for c in cells)}</tr>"

        note = f'<tr><td colspan="{len(self.columns)}">{html.escape(self.note)}</td></tr>'
        # Notebooks style the first class; the others keep MathJax off a label's dollar signs.
        return (
            '<table class="dataframe tex2jax_ignore mathjax_ignore">'
            f"<caption>{html.escape(self.title)}</caption>"
            f"<thead>{row('th', self.columns)}</thead>"
            f"<tbody>{''.join(row('td', cells) for cells in self.rows)}</tbody>"
            f"{f'<tfoot>{note}</tfoot>' if self.note else ''}</table>"
        )

    _repr_html_ = html


class Tabular:
    """Gives a result its `repr` and its notebook display, from its `table`."""

    def table(self) -> Table:
        """The table that it prints as.

        Returns:
            A `Table`, with all its rows. Printing leaves out the middle of a long one.
        """
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self.table().abridged())

    def _repr_html_(self) -> str:
        return self.table().abridged().html()
