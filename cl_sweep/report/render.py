"""A table as text, Markdown, LaTeX or CSV. In each of them, a user's names stay text."""

import re
import textwrap
from collections.abc import Callable, Iterator

import pandas as pd

from cl_sweep.console import aligned
from cl_sweep.report.table import Table

NOTE_WIDTH = 110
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
TO_LATEX = str.maketrans(LATEX)


def as_text(table: Table) -> str:
    above = [table.spanners, table.header] if table.spanners else [table.header]
    lines = aligned([*above, *_marked(table, table.rows, best="* {}", tie="~ {}")], table.text_columns)
    header, rows = lines[: len(above)], lines[len(above) :]
    body = _with_headings(table, rows, lambda heading, at: f"\n{heading}:" if at else f"{heading}:")
    notes = [line for note in table.notes_with_marks("A *", "A ~") for line in textwrap.wrap(note, NOTE_WIDTH)]
    return "\n".join([table.title, *header, "-" * len(header[-1]), *body, *notes])


def as_markdown(table: Table, setting: str) -> str:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(cells) + " |"

    spanners = table.spanners or [""] * len(table.header)
    header = [_markdown(f"{spanner} {title}") for spanner, title in zip(spanners, table.header, strict=True)]
    rule = "|" + "|".join(":---" if at < table.text_columns else "---:" for at in range(len(header))) + "|"
    cells = _marked(table, [list(map(_markdown, row)) for row in table.rows], best="**{}**", tie="*{}*")
    rest = [""] * (len(header) - 1)
    rows = _with_headings(table, list(map(line, cells)), lambda heading, _: line([f"*{_markdown(heading)}*", *rest]))
    notes = map(_markdown, table.notes_with_marks("Bold", "Italic type"))
    body = "\n".join([line(header), rule, *rows])
    return "\n\n".join([f"### {_markdown(table.title)}", _markdown(setting), body, *notes]) + "\n"


def as_latex(table: Table, setting: str) -> str:
    def escaped(cells: list[str]) -> list[str]:
        texts, numbers = cells[: table.text_columns], cells[table.text_columns :]
        return [*map(_latex, texts), *(_latex(cell).replace("-{}", "$-$") for cell in numbers)]

    def heading_lines(heading: str, at: int) -> str:
        line = rf"\multicolumn{{{len(table.header)}}}{{l}}{{\emph{{{_latex(heading)}}}}} \\"
        return f"\\midrule\n{line}" if at else line

    columns = "l" * table.text_columns + "r" * (len(table.header) - table.text_columns)
    notes = table.notes_with_marks("Bold", "Underlining")
    caption = " ".join([f"{table.title.removeprefix('Table 1: ')} ({setting}).", *notes])
    cells = _marked(table, list(map(escaped, table.rows)), best=r"\textbf{{\boldmath {}}}", tie=r"\underline{{{}}}")
    lines = [
        "% Needs the packages booktabs and graphicx, and T1 font encoding.",
        r"\begin{table}[htbp]",
        r"\centering",
        rf"\caption{{{_latex(caption[0].upper() + caption[1:])}}}",
        r"\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        *_latex_spanners(table),
        _latex_row(list(map(_latex, table.header))),
        r"\midrule",
        *_with_headings(table, list(map(_latex_row, cells)), heading_lines),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _latex_row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _latex_spanners(table: Table) -> list[str]:
    cells, rules, start = [], [], 1
    for title, width in table.spans():
        cells.append(rf"\multicolumn{{{width}}}{{c}}{{{_latex(title)}}}")
        if title:
            rules.append(rf"\cmidrule(lr){{{start}-{start + width - 1}}}")
        start += width
    return [_latex_row(cells), " ".join(rules)] if cells else []


def _marked(table: Table, rows: list[list[str]], best: str, tie: str) -> list[list[str]]:
    marked = [list(row) for row in rows]
    for (row, column), mark in table.marks.items():
        marked[row][column] = (best if mark == "best" else tie).format(rows[row][column])
    return marked


def _with_headings(table: Table, lines: list[str], as_line: Callable[[str, int], str]) -> Iterator[str]:
    for at, line in enumerate(lines):
        if at in table.headings:
            yield as_line(table.headings[at], at)
        yield line


def latex_document(tables: list[Table], setting: str) -> str:
    preamble = [
        r"\documentclass{article}",
        r"\usepackage{iftex}",
        r"\ifPDFTeX\usepackage[T1]{fontenc}\else\usepackage{fontspec}\fi",
        r"\usepackage[margin=2cm]{geometry}",
        r"\usepackage{booktabs,graphicx}",
        r"\begin{document}",
    ]
    return "\n".join([*preamble, *(as_latex(table, setting) for table in tables), r"\end{document}"]) + "\n"


def beyond_pdflatex(tables: list[Table]) -> str:
    """A few of the tables' characters that are neither Latin nor translated here."""
    rows = [row for table in tables for row in (*table.rows, table.header, table.spanners, table.notes, [table.title])]
    text = "".join(cell for row in rows for cell in row)
    return " ".join(sorted({character for character in text if character > "\u017f"} - {*LATEX, *"‘’“”—…"})[:5])  # noqa: RUF001


def as_csv(values: pd.DataFrame) -> str:
    texts = {cell for _, column in values.select_dtypes(exclude="number").items() for cell in column.unique()}
    guarded = {text: f"'{text}" for text in texts if isinstance(text, str) and FORMULA.match(text)}
    return (values.replace(guarded) if guarded else values).to_csv(index=False, lineterminator="\n")


def unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell


def _markdown(text: str) -> str:
    # An underscore between letters starts no emphasis, and names are full of them.
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _latex(text: str) -> str:
    return " ".join(text.split()).translate(TO_LATEX)
