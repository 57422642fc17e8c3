from dataclasses import dataclass

from cl_sweep.replay import Cue, Decision, Schedule


class LossCue(Cue):
    """How much the loss on old tasks' answers has risen."""

    name, label = "loss", "Loss"

    def value(self, reading):
        return reading.loss - reading.baseline_loss


@dataclass
class WhenLossFalls(Schedule):
    """One pass each time the training loss has fallen by a factor."""

    factor: float = 1.1

    def start_task(self, stage):
        self.level = None

    def after_step(self, step, prober):
        due = self.level is not None and step.loss < self.level / self.factor
        if due or self.level is None:
            self.level = step.loss
        return Decision(passes=int(due))
