"""The optimized module: a copy of the user's model whose calls run as rewritten graphs."""
