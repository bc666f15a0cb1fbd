"""Accuracy of the default recipe with each margin: ``python -m benchmarks.quality``."""
