"""IncLoRA: the ablation of O-LoRA (Wang et al., Findings of EMNLP 2023, arXiv 2310.14152) without its penalty.

Each task trains a new pair of LoRA matrices, and the pairs of earlier tasks stay frozen. After t tasks a layer computes

    W x + alpha / r × the sum over j ≤ t of B_j A_j x,

where r stays the rank of one pair. It needs no memory, and is not told the task at test time.
"""

from cl_sweep.methods import Method, Model, Task


class IncLora(Method):
    needs_pairs = True
    restarts_adapter = True

    def begin_task(self, model: Model, task: Task) -> None:
        if task.index > 0:
            model.grow()
