"""Verification, retrieval and identification metrics for embeddings, by cosine similarity."""

from largemargin.evaluation._all_pairs import (
    AllPairs,
    compare_all_pairs,
    eer,
    recall_at_1,
    tar_at_far,
)
from largemargin.evaluation._folds import Verification, verify_pairs
from largemargin.evaluation._open_set import OpenSet, search_open_set
from largemargin.evaluation._packed_pairs import PackedPairs, read_packed_pairs
from largemargin.evaluation._pair_list import PairList, read_pairs
from largemargin.evaluation._roc import Roc
from largemargin.evaluation._scoring import score_trials
from largemargin.evaluation._search import Nearest, nearest
from largemargin.evaluation._trials import Trials, read_trials

__all__ = [
    "AllPairs",
    "Nearest",
    "OpenSet",
    "PackedPairs",
    "PairList",
    "Roc",
    "Trials",
    "Verification",
    "compare_all_pairs",
    "eer",
    "nearest",
    "read_packed_pairs",
    "read_pairs",
    "read_trials",
    "recall_at_1",
    "score_trials",
    "search_open_set",
    "tar_at_far",
    "verify_pairs",
]
