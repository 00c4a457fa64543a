"""The trainers that tokenmill prepares data for."""
