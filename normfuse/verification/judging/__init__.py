"""Telling a difference from rounding, or from the loss that a smaller number format brings."""
