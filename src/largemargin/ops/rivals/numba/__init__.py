"""The CPU's kernels for the rivals op. See `largemargin.ops.cpu`."""
