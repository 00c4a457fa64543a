"""Older copies of the workflow import this class from here."""

from tokenmill.runner.needs import Needs

__all__ = ["Needs"]
