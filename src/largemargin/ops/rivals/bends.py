"""Bends: what a rule makes of a rival's logit ``z``, given four terms for each row.

``"quadratic"``, with terms (threshold, a, b, c)::

    a + b z + c z^2 where z > threshold, and z elsewhere

``"binary"`` and ``"binary-arc"``, with terms (shift, cos m, sin m, scale), are SphereFace2's::

    scale g(u) + shift,   g(u) = 2 ((u + 1) / 2)^power - 1

where ``u`` is the cosine ``z / scale``, or for the arc, that of the angle less ``m``. There is no
softmax then: the peak is 0, the total is the rivals' sum of softplus, and the spread is their sum
of sigmoids, which is the total's slope in the shift. No other term has a gradient.
"""

import torch
from torch import Tensor

from largemargin.ops.rivals.contract import Spec

KINDS = ("", "quadratic", "binary", "binary-arc")
LEAST_TOTAL = 1e-30  # A sum of softplus can underflow, and its logarithm must not.
LEAST_SINE = 1e-3  # The arc's slope is infinite at the poles.
_STEEPEST_QUADRATIC = 3.0


def is_binary(spec: Spec) -> bool:
    return spec.bend.startswith("binary")


def steepest(spec: Spec) -> float:
    """A bound on the bend's slope."""
    if not is_binary(spec):
        return _STEEPEST_QUADRATIC
    return spec.power / LEAST_SINE if spec.bend == "binary-arc" else spec.power


def bend(z: Tensor, terms: Tensor, spec: Spec, with_slope: bool) -> tuple[Tensor, Tensor | None]:
    """Return the bent logits, differentiably, and their slope if it is asked for and is not 1.

    Each of the terms must broadcast against ``z``.
    """
    if is_binary(spec):
        return _binary(z, terms, spec, with_slope and spec.true_slope)
    threshold, constant, linear, square = terms.detach()
    # Booleans are not vectorised on a CPU.
    is_hard = (z.detach() - threshold).sign_().relu_()
    rate = torch.addcmul(linear - 1, square, z)
    bent = z.addcmul(is_hard, constant.addcmul(rate, z))
    return bent, rate.addcmul_(square, z).mul_(is_hard).add_(1) if with_slope else None


def _binary(z: Tensor, terms: Tensor, spec: Spec, with_slope: bool) -> tuple[Tensor, Tensor | None]:
    shift, (cos_m, sin_m, scale) = terms[0], terms[1:].detach()
    moving, turn = z if spec.true_slope else z.detach(), None
    if spec.bend == "binary-arc":
        sine = torch.addcmul(scale * scale, moving, moving, value=-1)
        sine = sine.maximum((scale * LEAST_SINE).square()).sqrt()
        turn = cos_m.addcmul(moving / sine, sin_m, value=-1) if with_slope else None
        moving = (moving * cos_m).addcmul(sine, sin_m)
    # Rounding may put a cosine below -1, where a fractional power is NaN.
    half = torch.full_like(scale, 0.5).addcmul(moving, 0.5 / scale).relu()
    bent = (shift - scale).addcmul(half**spec.power, 2 * scale)
    if z.requires_grad and torch.is_grad_enabled() and not spec.true_slope:
        bent = bent + (z - z.detach())
    if not with_slope:
        return bent, None
    slope = half.pow_(spec.power - 1).mul_(spec.power)
    return bent, slope if turn is None else slope.mul_(turn)
