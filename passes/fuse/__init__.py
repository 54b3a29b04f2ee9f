"""Fuse: turn a norm and its neighbours into one kernel, or else the norm into its standard operator."""
