"""A weight's gradient that is multiplied out only when, and a block at a time as, it is read.

`readers` knows which weights have an optimiser that can take one. `terms` is the sum that backward
passes leave, and `gradient` makes it a tensor, so that it can be the weight's ``grad``.
"""
