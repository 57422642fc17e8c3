"""The files that `tables` writes."""

from collections.abc import Sequence
from pathlib import Path

from cl_sweep.errors import UserError
from cl_sweep.files import write_atomically
from cl_sweep.report.render import as_csv, as_latex, as_markdown, latex_document
from cl_sweep.report.scores_csv import scores_as_csv
from cl_sweep.report.sections import Section
from cl_sweep.store.folder import slug

# Lists what was written, so that no table or figure of an earlier state stays beside newer ones.
MANIFEST = ".written"


def table_files(sections: Sequence[Section], problems: Sequence[str]) -> dict[str, bytes]:
    return {
        folder + name: content
        for folder, section in zip(_folders(sections), sections, strict=True)
        for name, content in _section_files(section, problems).items()
    }


def report_files(sections: Sequence[Section], problems: Sequence[str]) -> dict[str, bytes]:
    """Drawing may add to a section's problems, so this comes before they are printed or written."""
    from cl_sweep.report.figures.draw import draw_figures
    from cl_sweep.report.html import as_html

    pictures = draw_figures(sections)
    files = {"report.html": as_html(sections, pictures, problems).encode()}
    for folder, of_section in zip(_folders(sections), pictures, strict=True):
        for picture in of_section:
            stem = f"{folder}figures/{picture.name}"
            files |= {f"{stem}.png": picture.png, f"{stem}.pdf": picture.pdf}
    return files


def _folders(sections: Sequence[Section]) -> list[str]:
    if len(sections) == 1:
        return [""]
    return [f"{number}-{slug(section.group.name)}/" for number, section in enumerate(sections, 1)]


def write_files(out: Path, files: dict[str, bytes], inputs: Sequence[Path]) -> None:
    manifest, sources = out / MANIFEST, {path.resolve() for path in inputs}
    earlier = set(manifest.read_text(encoding="utf-8").splitlines()) if manifest.is_file() else set()
    for name in files:
        if (out / name).resolve() in sources or ((out / name).exists() and name not in earlier):
            raise UserError(
                f"{out / name} would be overwritten, and is an input or not from `tables`. Choose another --out."
            )
    write_atomically(manifest, "\n".join(sorted(earlier | files.keys())).encode())
    for name, content in files.items():
        write_atomically(out / name, content)
    for name in earlier - files.keys():
        if (path := (out / name).resolve()).is_relative_to(out.resolve()) and path not in sources:
            path.unlink(missing_ok=True)
    write_atomically(manifest, "\n".join(sorted(files)).encode())


def _section_files(section: Section, problems: Sequence[str]) -> dict[str, bytes]:
    group = section.group
    # With a byte order mark, Excel reads λ and accents as UTF-8.
    files = {"scores.csv": scores_as_csv(group.runs).encode("utf-8-sig")}
    files["tables.tex"] = latex_document(section.tables, group.name).encode()
    if lines := [*problems, *group.problems]:
        files["problems.txt"] = "".join(f"{line}\n" for line in lines).encode()
    for table in section.tables:
        files[f"{table.name}.md"] = as_markdown(table, group.name).encode()
        files[f"{table.name}.tex"] = as_latex(table, group.name).encode()
        files[f"{table.name}.csv"] = as_csv(table.values).encode("utf-8-sig")
    return files
