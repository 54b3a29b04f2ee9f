"""Version 1 of the saved module, which is only read: one traced graph, its weights and its calls."""
