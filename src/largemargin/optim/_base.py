"""What the four optimisers share: a step is one `Update` for each parameter with a gradient."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch.optim import Optimizer

from largemargin.ops.deferred.gradient import DeferredGradient
from largemargin.optim._rules import Rule
from largemargin.optim._update import Update, run_together


class RowOptimizer(Optimizer):
    _RULE: ClassVar[type[Rule]]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient, and return what ``closure`` does."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        compiling = torch.compiler.is_compiling()
        (torch.compiler.disable(self._update_all) if compiling else self._update_all)()
        return loss

    @torch.no_grad()
    def _update_all(self) -> None:
        self._check()
        for group in self.param_groups:
            settings = self.defaults | group  # A loaded group may lack some.
            states = ((p, self.state[p]) for p in group["params"] if p.grad is not None)
            run_together([Update(p, own, self._RULE(p, own, settings)) for p, own in states])

    def _check(self) -> None:
        """Refuse the step before any of it is taken."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"A CUDA graph would freeze {type(self).__name__}'s count of steps. Use PyTorch's "
                "own optimiser in a recorded step."
            )
        for group in self.param_groups:
            for parameter in group["params"]:
                if isinstance(parameter.grad, DeferredGradient):
                    parameter.grad.terms.check()
