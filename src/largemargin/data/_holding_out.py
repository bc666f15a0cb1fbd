"""Choosing test samples from data that has no test part."""

import numpy as np

from largemargin.data._samples import UNLABELLED, Samples


def stratified(labels: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Return a mask of the same share of every class, but never of a class's last sample."""
    # RandomState's stream is frozen, so every NumPy version finds a run's split again.
    shuffled = np.random.RandomState(seed).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    labels = labels[by_class]
    # Evenly spaced picks along the classes round each class's share up or down without bias.
    picked = np.diff(np.floor(np.arange(len(labels) + 1) * fraction + 0.5)) > 0
    held = np.zeros(len(labels), dtype=bool)
    spare = np.bincount(labels[~picked] + 1, minlength=labels.max(initial=0) + 2) > 0
    held[by_class] = picked & spare[labels + 1] & (labels != UNLABELLED)
    return held


def hold_out(samples: Samples, contents: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Return a mask of test samples. Those with one value of ``contents`` stay together."""
    order = np.arange(len(samples))
    if samples.on_disk:  # By name, so that the order of a list's rows does not matter.
        keys = [str(name).replace("/", "\0") for name in samples.names]
        order = np.array(sorted(range(len(keys)), key=keys.__getitem__))
    _, firsts, groups = np.unique(contents[order], return_index=True, return_inverse=True)
    labels = samples.labels[order]
    # What is filed under two classes has no right answer to test for.
    disputed = np.isin(np.arange(len(firsts)), groups[labels != labels[firsts][groups]])
    rows = np.sort(firsts[~disputed])
    held = np.zeros(len(samples), dtype=bool)
    held[order] = np.isin(groups, groups[rows[stratified(labels[rows], fraction, seed)]])
    return held
