"""The rivals op on NVIDIA GPUs. `step` and `top` launch the kernels, as `plan` lays them out.

Common to all kernels: offsets are int64, as C * D can pass 2^31. Each output is written once,
without atomics. Sizes that depend on the batch are not specialised, or are multiples of 16, so a
new batch size compiles nothing.
"""
