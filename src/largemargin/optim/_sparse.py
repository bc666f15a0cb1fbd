"""`SparseSGD` and `SparseAdamW`."""

from torch.optim.optimizer import ParamsT

from largemargin.optim._base import RowOptimizer
from largemargin.optim._rules import AdamWRule, SGDRule


class SparseSGD(RowOptimizer):
    """``torch.optim.SGD`` on the rows that have a gradient.

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate.
        momentum: The share of a row's velocity that it keeps from its last update.
        weight_decay: The L2 penalty, added to the gradient.
        nesterov: Use Nesterov's momentum.
    """

    _RULE = SGDRule

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(params, SGDRule.settings(lr, momentum, weight_decay, nesterov))


class SparseAdamW(RowOptimizer):
    """``torch.optim.AdamW`` on the rows that have a gradient. Each row counts its own steps.

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate.
        betas: The decay of the gradient's running mean, and of its square's.
        eps: Added to the denominator.
        weight_decay: The decoupled decay.
    """

    _RULE = AdamWRule

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, AdamWRule.settings(lr, betas, eps, weight_decay))
