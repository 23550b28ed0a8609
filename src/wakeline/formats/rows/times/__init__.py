"""Columns of times: finding their format, and reading them by it.

A format is a `strptime` pattern, ISO 8601, a unit since 1970, or Excel's days. Where a column
could be read in two ways, such as day or month first, that is an error and never a guess.
"""
