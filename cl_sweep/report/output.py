"""All that is shown of each group of runs, and the files that hold it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from cl_sweep.errors import UserError
from cl_sweep.files import write_atomically
from cl_sweep.report import measures, tables
from cl_sweep.report.comparisons import Question, baseline_pairs, compare, control_pairs, variances
from cl_sweep.report.grouping import Group
from cl_sweep.report.logged_runs import beside_logged_runs
from cl_sweep.report.render import Table, as_csv, as_latex, as_markdown, latex_document
from cl_sweep.report.runs import in_blocks, records
from cl_sweep.report.scores_csv import scores_frame
from cl_sweep.report.timing.tables import foretelling, lambda_grid
from cl_sweep.store.folder import slug

# Lists what was written, so that no table or figure of an earlier state stays beside newer ones.
MANIFEST = ".written"


@dataclass
class Section:
    group: Group
    folder: str  # where its files go: "", or a name and a slash
    blocks: pd.DataFrame
    tests: pd.DataFrame  # against the baseline
    tables: list[Table]


def make_sections(groups: Sequence[Group], question: Question, published: bool) -> Iterator[Section]:
    for number, group in enumerate(groups, 1):
        with_baseline, with_reference = baseline_pairs(group, question.baseline), control_pairs(group)
        tests, controls = compare(group.runs, with_baseline, question), compare(group.runs, with_reference, question)
        compared = with_baseline + with_reference
        blocks = in_blocks(group.runs, compared)
        found = [tables.table1(group, blocks, published), *measures.perplexity(blocks), *beside_logged_runs(group)]
        found += tables.paper_tables(group, blocks, question, records(controls) + records(tests))
        found += lambda_grid(group, compared, published)
        if with_baseline:
            found.append(tables.of_tests("comparisons", tables.against(tests), tests, tables.differ_note(group)))
        if with_reference:
            title = f"Timing or amount? {question.measure.upper()} of each control against its reference"
            found.append(tables.of_tests("controls", title, controls))
        if splits := list(variances(group, tests)):
            found.append(tables.of_variances(pd.DataFrame(splits)))
        found.append(measures.learning(blocks))
        found += [*measures.forward_transfer(group, compared), *measures.held_out(group, compared)]
        if group.runs["replay_tokens"].notna().any():  # a scores file has no costs
            found += [*foretelling(group), *measures.resources(blocks), measures.costs(blocks)]
        yield Section(group, f"{number}-{slug(group.name)}/" if len(groups) > 1 else "", blocks, tests, found)


def table_files(section: Section, problems: Sequence[str]) -> dict[str, bytes]:
    group = section.group
    files = {"scores.csv": as_csv(scores_frame(group.runs))}
    files["tables.tex"] = latex_document(section.tables, group.name).encode()
    if lines := [*problems, *group.problems]:
        files["problems.txt"] = "".join(f"{line}\n" for line in lines).encode()
    for table in section.tables:
        files[f"{table.name}.md"] = as_markdown(table, group.name).encode()
        files[f"{table.name}.tex"] = as_latex(table, group.name).encode()
        files[f"{table.name}.csv"] = as_csv(table.values)
    return {section.folder + name: content for name, content in files.items()}


def write_files(out: Path, files: dict[str, bytes], inputs: Sequence[Path]) -> None:
    manifest, sources = out / MANIFEST, {path.resolve() for path in inputs}
    earlier = set(manifest.read_text(encoding="utf-8").splitlines()) if manifest.is_file() else set()
    for name in files:
        if (out / name).resolve() in sources or ((out / name).exists() and name not in earlier):
            raise UserError(f"{out / name} would be overwritten, and is an input or not from `tables`. Change --out.")
    write_atomically(manifest, "\n".join(sorted(earlier | files.keys())).encode())
    for name, content in files.items():
        write_atomically(out / name, content)
    for name in earlier - files.keys():
        if (path := (out / name).resolve()).is_relative_to(out.resolve()) and path not in sources:
            path.unlink(missing_ok=True)
    write_atomically(manifest, "\n".join(sorted(files)).encode())
