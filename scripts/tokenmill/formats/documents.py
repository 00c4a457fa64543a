"""A DataLoader pickles this class by its path, so the first release's path must keep working."""

from tokenmill.bundle.documents import Documents

__all__ = ["Documents"]
