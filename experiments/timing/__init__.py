"""The parts of `experiments.benchmark`.

`serve.py`, and all that it imports from here, also runs on other releases' code, with this package
named `timing`. Those files use only the public names of the first release.
"""
