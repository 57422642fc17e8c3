"""A table, and its forms as text, Markdown, LaTeX and CSV. In each of them, a user's names stay text."""

import math
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import pandas as pd

from cl_sweep.console import aligned

NO_VALUE = "–"
# A spreadsheet would run such a cell as a formula. Apostrophes in front count too, so that guarding can be undone.
FORMULA = re.compile(r"'*[=+\-@\t\r]")
GREEK = "alpha beta gamma delta epsilon zeta eta theta kappa lambda mu nu xi pi rho sigma tau phi chi psi omega"
LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*`"},  # \\[, \\* and !` mean something else
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\textquotedbl{}",
    "-": "-{}",  # no dash ligatures
    "–": "--",
    "±": r"$\pm$",
    "†": r"$\dagger$",
    "‡": r"$\ddagger$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "→": r"$\rightarrow$",
    "Δ": r"$\Delta$",
    **{letter: f"$\\{name}$" for letter, name in zip("αβγδεζηθκλμνξπρστφχψω", GREEK.split(), strict=True)},
}
LATEX_PREAMBLE = r"""\documentclass{article}
\usepackage{iftex}
\ifPDFTeX\usepackage[T1]{fontenc}\else\usepackage{fontspec}\fi
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs,graphicx}
\begin{document}"""


@dataclass
class Table:
    name: str  # of its files
    title: str
    values: pd.DataFrame  # unrounded, for the CSV file
    cells: pd.DataFrame  # as shown
    text_columns: int  # on the left; the others hold numbers
    notes: list[str]
    headings: list[str] = field(default_factory=list)  # if there are any, the one under which each row stands
    marks: dict[tuple[int, int], str] = field(default_factory=dict)  # "best" or "tie", by row and column

    @property
    def header(self) -> list[list[str]]:
        """A row of titles for each level of the columns."""
        return self.cells.columns.to_frame().to_numpy().T.tolist()

    def rows(self, escape: Callable[[str], str], best: str, tie: str) -> Iterator[tuple[str, list[str]]]:
        """The heading that begins at each row, if any, and its cells. `best` and `tie` are formats for marked ones."""
        forms, headings = {"best": best, "tie": tie, "": "{}"}, self.headings or [""] * len(self.cells)
        for row, cells in enumerate(self.cells.to_numpy()):
            heading = "" if row and headings[row] == headings[row - 1] else escape(headings[row])
            yield heading, [forms[self.marks.get((row, at), "")].format(escape(cell)) for at, cell in enumerate(cells)]

    def notes_with_legend(self, best: str, tie: str) -> list[str]:
        legend = (
            f"{best} marks the highest mean of a column. {tie} marks a tie with it: a Holm-corrected paired t-test "
            "shows no difference, or the runs allow no test."
        )
        return [*self.notes, legend] if self.marks else self.notes


def number(value: float, digits: int = 2, sign: str = "") -> str:
    return NO_VALUE if math.isnan(value) else f"{value:{sign}z,.{digits}f}"


def count(value: float) -> str:
    """A mean of whole numbers: 9, or 9.3."""
    return number(value, 1).removesuffix(".0")


def with_spread(rows: pd.DataFrame, measure: str) -> pd.Series:
    return rows[measure].map(number) + (" ± " + rows[f"{measure}_std"].map(number)).replace(f" ± {NO_VALUE}", "")


def as_text(table: Table) -> str:
    headings, rows = zip(*table.rows(str, best="* {}", tie="~ {}"), strict=True)
    lines = aligned([*table.header, *rows], table.text_columns)
    header, body = lines[: -len(rows)], lines[-len(rows) :]
    body = [f"{heading}:\n{line}" if heading else line for heading, line in zip(headings, body, strict=True)]
    notes = [textwrap.fill(note, 110) for note in table.notes_with_legend("A *", "A ~")]
    return "\n".join([table.title, *header, "-" * len(header[-1]), *body, *notes])


def as_markdown(table: Table, setting: str) -> str:
    header = [_markdown(" ".join(titles)) for titles in zip(*table.header, strict=True)]
    rows = [header, [":---" if at < table.text_columns else "---:" for at in range(len(header))]]
    for heading, cells in table.rows(_markdown, best="**{}**", tie="*{}*"):
        rows += [[f"*{heading}*", *[""] * (len(header) - 1)], cells] if heading else [cells]
    body = "\n".join(f"| {' | '.join(cells)} |" for cells in rows)
    notes = map(_markdown, table.notes_with_legend("Bold", "Italic type"))
    return "\n\n".join([f"### {_markdown(table.title)}", _markdown(setting), body, *notes]) + "\n"


def _markdown(text: str) -> str:
    # An underscore between letters starts no emphasis, and names are full of them.
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def as_latex(table: Table, setting: str) -> str:
    texts, columns, body = table.text_columns, len(table.cells.columns), list[str]()
    for heading, cells in table.rows(_latex, best=r"\textbf{{\boldmath {}}}", tie=r"\underline{{{}}}"):
        body += [r"\midrule"] if heading or not body else []
        body += [rf"\multicolumn{{{columns}}}{{l}}{{\emph{{{heading}}}}} \\"] if heading else []
        body.append(" & ".join([*cells[:texts], *(cell.replace("-{}", "$-$") for cell in cells[texts:])]) + r" \\")
    notes = table.notes_with_legend("Bold", "Underlining")
    caption = " ".join([f"{table.title.removeprefix('Table 1: ')} ({setting}).", *notes])
    lines = [
        "% Needs the packages booktabs and graphicx, and T1 font encoding.",
        r"\begin{table}[htbp]\centering",
        rf"\caption{{{_latex(caption[0].upper() + caption[1:])}}}\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{'l' * texts}{'r' * (columns - texts)}}}\toprule",
        *(" & ".join(map(_latex, titles)) + r" \\" for titles in table.header),
        *body,
        r"\bottomrule\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def latex_document(tables: Sequence[Table], setting: str) -> str:
    return "\n".join([LATEX_PREAMBLE, *(as_latex(table, setting) for table in tables), "\\end{document}\n"])


def _latex(text: str) -> str:
    return "".join(LATEX.get(character, character) for character in " ".join(text.split()))


def as_csv(values: pd.DataFrame) -> bytes:
    guarded = values.map(lambda cell: f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell)
    # With a byte order mark, Excel reads λ and accents as UTF-8.
    return guarded.to_csv(index=False, lineterminator="\n").encode("utf-8-sig")


def unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell
