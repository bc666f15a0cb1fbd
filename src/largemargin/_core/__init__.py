"""One call to a head, in order: `batch`, `sample`, `score`, `tail` and `state`.

`call` strings them together, and `module` is what the plain and the sharded head share.
"""
