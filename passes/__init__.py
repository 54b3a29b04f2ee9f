"""The compiler: one set of passes over one small vocabulary, with no framework but NumPy."""
