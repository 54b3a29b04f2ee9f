"""Plumbing that knows nothing of models: files, threads, timing and trust."""
