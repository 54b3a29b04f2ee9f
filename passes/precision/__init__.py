"""Rescale and convert: move powers of two into weights until every value fits float16, and change the types.

    norm(c * x, c * c * eps) = norm(x, eps)

With c a power of two that is exact in floating point too. A value's *exponent* is the power of two by which
the new graph holds it: the new value is the old one times 2**exponent.
"""
