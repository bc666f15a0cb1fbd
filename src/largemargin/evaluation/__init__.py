"""Verification and retrieval metrics for embeddings, by cosine similarity."""

from largemargin.evaluation._all_pairs import (
    AllPairs,
    compare_all_pairs,
    eer,
    recall_at_1,
    tar_at_far,
)
from largemargin.evaluation._folds import Verification, verify_pairs
from largemargin.evaluation._pair_list import PairList, read_pairs
from largemargin.evaluation._roc import Roc

__all__ = [
    "AllPairs",
    "PairList",
    "Roc",
    "Verification",
    "compare_all_pairs",
    "eer",
    "read_pairs",
    "recall_at_1",
    "tar_at_far",
    "verify_pairs",
]
