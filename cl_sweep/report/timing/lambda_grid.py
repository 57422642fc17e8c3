"""The λ grid: each cue and weight beside the baseline and the gate."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import pandas as pd

from cl_sweep.report.clock_study import BASELINE, GATE, has_fixed_cue
from cl_sweep.report.finished import Run
from cl_sweep.report.groups import Group
from cl_sweep.report.rows import BLOCKS_NOTE, SPREAD_NOTE, Row, headings_of, make_blocks
from cl_sweep.report.table import NO_VALUE, Table, count, number
from cl_sweep.report.tables.summaries import PUBLISHED_NOTE, published_figures, score_cells


def lambda_grid(group: Group, compared: Sequence[tuple[Row, Row]], published: bool) -> Table | None:
    rows = [row for row in group.rows if has_fixed_cue(row.first) or _schedule(row.first) in (BASELINE, GATE)]
    if all(_schedule(row.first) == BASELINE and not has_fixed_cue(row.first) for row in rows):
        return None
    cues = list(dict.fromkeys(cue for run in group.runs for cue in run.schedule.get("moved_the_clock", ())))
    blocks = make_blocks(rows, compared)
    records = [_record(row, cues) | {"block": block.number} for block in blocks for row in block.rows]
    header = ["Stream", "Method", "OP", "BWT", "Passes", "Final α", "Moved the clock", "Runs"]
    headings = headings_of(blocks)
    notes = [SPREAD_NOTE, "Moved the clock is the share of probe steps at which a cue pushed it."]
    notes += [BLOCKS_NOTE] if headings else []
    if theirs := _published(dict.fromkeys(row.stream for row in rows) if published else ()):
        headings = (headings or {0: "Measured"}) | {len(records): "As published"}
        records += theirs
        notes.append(PUBLISHED_NOTE)
    lines = [_cells(record, cues) for record in records]
    return Table("lambda_grid", "The λ grid", header, lines, 2, pd.DataFrame(records), notes, headings)


def _published(streams: Iterable[str]) -> list[dict[str, Any]]:
    records = [it for stream in streams for it in published_figures(stream) if "drift-clock" in it["source"]]
    return [record | {"method": f"{record['method']} (published)"} for record in records]


def _schedule(run: Run) -> str:
    return run.added_schedule or run.method


def _record(row: Row, cues: Sequence[str]) -> dict[str, Any]:
    return {
        "stream": row.stream,
        "method": row.name,
        "cue": row.first.schedule.get("cue"),
        "lambda": row.first.schedule.get("lambda"),
        **row.summary("op", "bwt"),
        "passes": row.mean("passes"),
        "alpha": row.mean(lambda run: run.schedule.get("alpha")),
        **{f"moved_{cue}": row.mean(partial(_share_moved, cue)) for cue in cues},
        "runs": len(row.runs),
    }


def _share_moved(cue: str, run: Run) -> float | None:
    probe_steps, moved = run.schedule.get("probe_steps"), run.schedule.get("moved_the_clock", {})
    return 100 * moved[cue] / probe_steps if probe_steps and cue in moved else None


def _cells(record: dict[str, Any], cues: Sequence[str]) -> list[str]:
    shares = [f"{cue} {record[f'moved_{cue}']:.0f}%" for cue in cues if pd.notna(record.get(f"moved_{cue}"))]
    return [
        record["stream"],
        record["method"],
        *score_cells(record),
        count(record["passes"]),
        number(record["alpha"]),
        ", ".join(shares) or NO_VALUE,
        count(record.get("runs")),
    ]
