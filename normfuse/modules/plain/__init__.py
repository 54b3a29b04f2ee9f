"""`Result.plain()`: the rewrites that can be made in the layers of a model, which then needs no normfuse."""
