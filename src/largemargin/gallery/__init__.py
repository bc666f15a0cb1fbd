"""Recognising classes from a few enrolled examples, with no training."""

from largemargin.gallery._gallery import Gallery, Matches
from largemargin.gallery._photos import enroll, identify

__all__ = ["Gallery", "Matches", "enroll", "identify"]
