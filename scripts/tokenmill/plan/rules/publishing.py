"""Older copies of the workflow import this class from here."""

from tokenmill.runner.publishing import Publishing

__all__ = ["Publishing"]
