"""The management commands.

A command in `commands/` checks its arguments, calls `ops/` to do the work, and prints the result
with `output.write()`.
"""
