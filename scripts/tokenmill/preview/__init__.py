"""`tokenmill preview`: a few documents of each source, as a run would read and judge them."""
