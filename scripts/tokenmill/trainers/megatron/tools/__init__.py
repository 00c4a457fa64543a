"""The commands for prefixes that a user has already: `doctor`, and `index --bundle`."""
