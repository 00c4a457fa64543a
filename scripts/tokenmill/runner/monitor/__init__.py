"""Show how far a run has come: live, and in `tokenmill status`."""
