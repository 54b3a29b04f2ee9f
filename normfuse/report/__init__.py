"""What happened to every norm, for the terminal, as JSON and as a page."""

from normfuse.report.report import Report

__all__ = ["Report"]
