"""Frontends read a host graph into the passes' vocabulary, and write the changes back."""
