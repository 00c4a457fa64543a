"""Loops that numba compiles. They take a text as an array of code points, called `codes`.

Their callers allocate every array, and nothing here checks an index. Any constant that a kernel
uses must be defined in this folder, or an edit to it would leave stale code in numba's cache.
"""
