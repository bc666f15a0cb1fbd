"""The rivals op: the few numbers of each row that a margin loss depends on.

`contract` says what it is given and returns, and `op` chooses among `plain`, `blocked` and
`triton`. `small` is a short cut for the commonest small heads, and `top_classes` serves `predict`.
"""
