"""Recognize: see what a stretch of the graph computes, however it is spelled. Every plan here is a view."""
