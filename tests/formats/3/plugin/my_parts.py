from cl_sweep.replay import Cue, Decision, Schedule


class LossCue(Cue):
    """How much the loss on old tasks' answers has risen."""

    name, label = "loss", "Loss"

    def value(self, reading):
        return reading.loss - reading.baseline_loss


class WhenLossFalls(Schedule):
    """One pass each time the training loss has fallen by a factor."""

    def __init__(self, factor):
        self.factor, self.level = factor, None

    def start_task(self, stage):
        self.level = None

    def after_step(self, step, prober):
        due = self.level is not None and step.loss < self.level / self.factor
        if due or self.level is None:
            self.level = step.loss
        return Decision(passes=int(due))

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]
