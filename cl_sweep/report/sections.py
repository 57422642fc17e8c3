"""Everything that is shown of one group of runs: its comparisons, and its tables by topic."""

from dataclasses import dataclass

from cl_sweep.report.comparisons import Comparison, Question, against_baseline, against_references
from cl_sweep.report.groups import Group
from cl_sweep.report.ranking import Ranking
from cl_sweep.report.render import beyond_pdflatex
from cl_sweep.report.rows import Block, make_blocks
from cl_sweep.report.table import Table
from cl_sweep.report.tables import differences, summaries, transfer
from cl_sweep.report.tables.layouts import Layouts
from cl_sweep.report.timing.lambda_grid import lambda_grid
from cl_sweep.report.timing.prediction import predictions_table
from cl_sweep.report.variance import VarianceSplit, split_comparisons


@dataclass
class Section:
    group: Group
    blocks: list[Block]
    comparisons: list[Comparison]  # against the baseline
    variances: list[tuple[Comparison, VarianceSplit]]
    ranking: Ranking
    topics: dict[str, list[Table]]

    @property
    def tables(self) -> list[Table]:
        return [table for tables in self.topics.values() for table in tables]


def make_section(group: Group, question: Question, published: bool) -> Section:
    comparisons, controls = against_baseline(group, question), against_references(group, question)
    compared = [(comparison.row, comparison.against) for comparison in (*comparisons, *controls)]
    blocks = make_blocks(group.rows, compared)
    ranking = Ranking(question, [*controls, *comparisons])
    variances = split_comparisons(comparisons, group.problems)
    found = {
        "Results": [
            summaries.table1(group, blocks, published),
            *Layouts(group, blocks, ranking).tables(),
            lambda_grid(group, compared, published),
        ],
        "Comparisons": [
            differences.comparisons_table(group, comparisons),
            differences.controls_table(controls),
            differences.variance_table(variances),
        ],
        "Learning": [
            summaries.learning(group),
            transfer.forward_transfer_table(group, compared),
            transfer.held_out_table(group, compared),
            predictions_table(group),
        ],
        "Costs": [summaries.resources(group), summaries.costs(group)],
    }
    topics = {topic: [table for table in tables if table] for topic, tables in found.items() if any(tables)}
    section = Section(group, blocks, comparisons, variances, ranking, topics)
    if unusual := beyond_pdflatex(section.tables):
        group.problems.append(f"Warning: for {unusual}, the LaTeX files need XeLaTeX or LuaLaTeX and a fitting font.")
    return section
