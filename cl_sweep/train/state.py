"""All that a runner needs to go on, as a checkpoint holds it."""

from dataclasses import asdict
from typing import Any

from cl_sweep.replay.released import PenaltyAndBatches
from cl_sweep.store.costs import Cost
from cl_sweep.train.loop import Runner
from cl_sweep.train.position import Cursor, Record


def state_of(runner: Runner) -> dict[str, Any]:
    is_under_way = not runner.finished and runner.cursor.phase not in ("zero_shot", "start")
    stream = {
        "memory": list(runner.memory),
        "draws": runner.memory.draws,
        "stage": runner.stage if is_under_way else None,
    }
    return {
        "cursor": asdict(runner.cursor),
        "record": asdict(runner.record),
        "costs": {account: asdict(cost) for account, cost in runner.costs.items()},
        "weights": runner.learner.weights.detach(),
        "frozen": runner.learner.adapter.frozen,
        "evaluated_weights": runner.evaluated_weights,
        "parts": {name: part.state_dict() for name, part in stateful_parts(runner).items()},
        "attributes": runner.attributes.dump(beside=stream),
    }


def restore(runner: Runner, state: dict[str, Any]) -> None:
    runner.cursor, runner.record = Cursor(**state["cursor"]), Record(**state["record"])
    runner.costs = {account: Cost(**cost) for account, cost in state["costs"].items()}
    runner.learner.set_weights(state["weights"])
    runner.learner.adapter.set_frozen(state["frozen"])
    runner.evaluated_weights = dict(state["evaluated_weights"])
    for name, part in stateful_parts(runner).items():
        part.load_state_dict(state["parts"][name])
    # After a plug-in's own load_state_dict, which may have missed something.
    stream = runner.attributes.load(state["attributes"])
    runner.memory[:], runner.memory.draws = stream["memory"], stream["draws"]
    if stream["stage"]:
        runner.enter(stream["stage"])
    for name in runner.attributes.lost(state["attributes"]):
        warning = (
            f"{name} could not be saved, so it started afresh when the run was resumed. "
            "If it changes during a run, this result is wrong: give its class a state_dict and a load_state_dict."
        )
        if warning not in runner.record.warnings:
            runner.record.warnings.append(warning)


def stateful_parts(runner: Runner) -> dict[str, Any]:
    parts: dict[str, Any] = {"schedule": runner.schedule, "prober": runner.prober, **runner.optimizers}
    if runner.average:
        parts["average"] = runner.average
    if isinstance(runner.method, PenaltyAndBatches):
        parts |= {"penalty": runner.method.penalty_part, "batches": runner.method.batch_source}
    return parts
