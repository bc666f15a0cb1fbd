"""Softmax and its cross-entropy along any axis.

`op` chooses among `plain`, `large_cpu` and `tiled`. The last two are modules of four passes:
``softmax``, ``softmax_backward``, ``surprise`` and ``surprise_backward``. A slice of only -inf has
probabilities of 0, a zero gradient and an infinite loss.
"""
