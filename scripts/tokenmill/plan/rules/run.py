"""Older copies of the workflow import this class from here."""

from tokenmill.runner.run import Run

__all__ = ["Run"]
