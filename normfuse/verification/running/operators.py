"""Families of operators, by the lower-case names of either framework."""

LOOKUPS = frozenset({"gather", "embedding"})
"""Operators that read rows of their first operand."""
LAYOUT_CHANGES = frozenset(
    {"alias", "cat", "clone", "concat", "contiguous", "expand", "flatten", "getitem", "identity", "permute"}
    | {"reshape", "select", "slice", "split", "squeeze", "t", "transpose", "unsqueeze", "view"}
)
"""Operators that move elements and compute nothing."""
CASTS = frozenset({"_to_copy", "cast", "to"})
PRODUCTS = frozenset(
    {"addmm", "bmm", "gemm", "linear", "matmul", "mm"}
    | {"conv", "conv1d", "conv2d", "conv3d", "convolution", "convtranspose"}
    | {"conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
)
TESTS_OF_FINITENESS = frozenset({"isfinite", "isinf", "isnan", "nan_to_num"})
ORDERINGS = frozenset({"ge", "greater", "greaterorequal", "gt", "le", "less", "lessorequal", "lt"})
