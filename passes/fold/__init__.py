"""Fold: move a per-channel affine through the graph until layers with weights have absorbed all of it."""
