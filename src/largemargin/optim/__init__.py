"""Optimisers and clipping for heads with very many classes.

`FusedSGD` and `FusedAdamW` train a head without ever storing its weight's gradient.

`SparseSGD` and `SparseAdamW` take the row-sparse gradients of a head with ``sparse=True``. A row
that a step did not sample is left alone: its momentum, moments and weight decay wait for its next
turn. Dense gradients are accepted too, and give what PyTorch's own optimisers give.

All four update half-precision weights and state in float32, and round the result at random, so
that steps too small for the dtype still add up.
"""

from largemargin.optim._clipping import clip_grad_norm_
from largemargin.optim._fused import FusedAdamW, FusedSGD
from largemargin.optim._sparse import SparseAdamW, SparseSGD

__all__ = ["FusedAdamW", "FusedSGD", "SparseAdamW", "SparseSGD", "clip_grad_norm_"]
