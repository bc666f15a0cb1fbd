"""`FusedSGD` and `FusedAdamW`: optimisers for which a head defers its weight's gradient."""

from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from largemargin._core.module import HeadBase
from largemargin.ops.deferred.readers import defer_while_alive
from largemargin.optim._base import RowOptimizer
from largemargin.optim._rules import AdamWRule, Settings, SGDRule


class _FusedOptimizer(RowOptimizer):
    _weights: list[tuple[HeadBase, Tensor]]

    def __init__(self, head: nn.Module, settings: Settings, **unsupported: bool) -> None:
        name = type(self).__name__
        modules = head.modules() if isinstance(head, nn.Module) else ()
        heads = [module for module in modules if isinstance(module, HeadBase)]
        if not heads:
            raise TypeError(
                f"head must be a MarginHead, a ShardedMarginHead or a module that has one, got "
                f"{type(head).__name__}. Write {name}(head), not {name}(head.parameters())."
            )
        for option in (option for option, is_on in unsupported.items() if is_on):
            raise ValueError(f"{name} cannot be {option}. Use PyTorch's own optimiser for that.")
        super().__init__(head.parameters(), settings)
        # A parametrised weight is made anew for each call, and gets a dense gradient.
        self._watch([(each, each.weight) for each in heads if not is_parametrized(each, "weight")])

    def _watch(self, weights: list[tuple[HeadBase, Tensor]]) -> None:
        self._weights = weights
        for _, weight in weights:
            defer_while_alive(self, weight)

    def _check(self) -> None:
        super()._check()
        for head, weight in self._weights:
            if weight.grad is None and getattr(head, "weight", None) is not weight:
                raise RuntimeError(
                    f"The head's weight was replaced after this {type(self).__name__} was made, so "
                    "it would not be trained. Make the optimiser after resizing, tying, assigning "
                    "or sharding the weight."
                )

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_weights": self._weights}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_weights" in state:  # A copy, as opposed to `load_state_dict`.
            self._watch(state["_weights"])


class FusedSGD(_FusedOptimizer):
    """``torch.optim.SGD`` for a head, without the memory or the passes of its weight's gradient.

    While this optimiser exists, backward leaves the gradient's factors in ``weight.grad``, and
    `step` multiplies them out a block at a time and uses them up. Accumulation, clipping by norm,
    ``GradScaler`` and ``zero_grad`` keep them so; any other reader gets the dense gradient.

    Args:
        head: A `MarginHead` or `ShardedMarginHead`, or a module that has one. All its parameters
            are trained. With ``sparse=True``, a head is trained as by `SparseSGD`.
        lr: The learning rate.
        momentum: The share of the velocity that it keeps from the last step.
        dampening: The share of the gradient that is left out of the velocity.
        weight_decay: The L2 penalty, added to the gradient.
        nesterov: Use Nesterov's momentum.
        maximize: Step up the gradient.
        foreach: Has no effect.
        differentiable: Must be False.
        fused: Has no effect.

    Example:
        >>> import torch
        >>> from largemargin import MarginHead
        >>> head = MarginHead(64, 100_000, dtype=torch.bfloat16)
        >>> optimizer = FusedSGD(head, lr=0.1, momentum=0.9)
        >>> head(torch.randn(32, 64).bfloat16(), torch.randint(100_000, (32,))).backward()
        >>> optimizer.step()
        >>> optimizer.zero_grad()
    """

    _RULE = SGDRule

    def __init__(
        self,
        head: nn.Module,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        settings = SGDRule.settings(lr, momentum, weight_decay, nesterov, dampening, maximize)
        super().__init__(head, settings, differentiable=differentiable)


class FusedAdamW(_FusedOptimizer):
    """``torch.optim.AdamW`` for a head, as `FusedSGD` is ``torch.optim.SGD``.

    Args:
        head: A `MarginHead` or `ShardedMarginHead`, or a module that has one. All its parameters
            are trained. With ``sparse=True``, a head is trained as by `SparseAdamW`.
        lr: The learning rate.
        betas: The decay of the gradient's running mean, and of its square's.
        eps: Added to the denominator.
        weight_decay: The decoupled decay.
        amsgrad: Divide by the root of the largest mean square so far.
        maximize: Step up the gradient.
        foreach: Has no effect.
        capturable: Must be False.
        differentiable: Must be False.
        fused: Has no effect.
    """

    _RULE = AdamWRule

    def __init__(
        self,
        head: nn.Module,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        settings = AdamWRule.settings(lr, betas, eps, weight_decay, amsgrad, maximize)
        super().__init__(head, settings, capturable=capturable, differentiable=differentiable)
