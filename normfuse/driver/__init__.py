"""Takes a model through the frontends, the passes, the trial and the verifier. Start at `pipeline.py`."""
