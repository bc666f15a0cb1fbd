"""Readers for labelled images and features, and the split into training and test parts."""
