"""Fold: move a per-channel map through the graph until layers with weights have absorbed all of it."""
