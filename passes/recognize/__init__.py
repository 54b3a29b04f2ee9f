"""Recognize: find what a group of nodes computes, however it is decomposed. Every plan here is a view."""
