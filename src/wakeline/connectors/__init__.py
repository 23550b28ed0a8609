"""The built-in feeds, sources and outputs: a module or a small package for each `type`.

A package has its components in `__init__.py`, which must load without any optional extra. It
imports the modules that need a driver when they are first used, and they never import it back.

A module that has no `kind` is shared, as `options`, `polling`, `web` and `brokers` are.
"""
