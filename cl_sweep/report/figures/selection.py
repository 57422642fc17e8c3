"""Which runs a figure shows. Whatever stands side by side in it has the same orders and seeds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cl_sweep.report.collect import bunch, listed
from cl_sweep.report.rows import Row, Trials, describe_trials

MAX_METHODS = 36


@dataclass(frozen=True)
class Selection:
    rows: list[Row]
    left_out: list[str]  # labels

    @property
    def trials(self) -> str:
        return describe_trials(self.rows[0])

    @property
    def title(self) -> str:
        """For a figure of means, which needs one only if they are not those of all runs."""
        return "" if all(len(row.runs) == row.all_runs for row in self.rows) else self.trials

    @property
    def caption(self) -> str:
        left_out = f" Not shown: {listed(self.left_out, '; ', most=4)}." if self.left_out else ""
        return f"On {self.trials}.{left_out}"


def on_shared_runs(rows: Sequence[Row]) -> Selection:
    return _fullest(rows, _candidates(rows))


def on_one_order(rows: Sequence[Row]) -> Selection:
    by_order = [bunch(sorted(trials), lambda trial: trial[0]).values() for trials in _candidates(rows)]
    return _fullest(rows, (frozenset(trials) for parts in by_order for trials in parts))


def on_one_run(rows: Sequence[Row]) -> Selection:
    return _fullest(rows, (frozenset({run.trial}) for row in rows for run in row.runs))


def _candidates(rows: Sequence[Row]) -> list[Trials]:
    own = list(dict.fromkeys(row.trials for row in rows))
    single = [frozenset({run.trial}) for row in rows for run in row.runs]
    return [trials for trials in dict.fromkeys([*own, frozenset.intersection(*own), *single]) if trials]


def _fullest(rows: Sequence[Row], candidates: Iterable[Trials]) -> Selection:
    def worth(trials: Trials) -> tuple[bool, int]:
        """Methods count for more than runs, but one method that has barely begun does not cost all others theirs."""
        methods = sum(trials <= row.trials for row in rows)
        return methods > 1, methods**2 * len(trials)

    chosen = max(dict.fromkeys(candidates), key=worth)
    shown = [row.only(chosen) for row in rows if chosen <= row.trials][:MAX_METHODS]
    labels = {row.label for row in shown}
    return Selection(shown, [row.label for row in rows if row.label not in labels])
