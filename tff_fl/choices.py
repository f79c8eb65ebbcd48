"""The names that arguments may take. They are here so that flags know them without TensorFlow."""

import re

AVERAGES = ("holders", "cohort")
SAMPLINGS = ("fixed", "poisson")
CLIENT_WEIGHTINGS = ("examples", "uniform")
NODE_INITS = ("shared", "independent", "scaled")
PARTITIONS = ("natural", "iid", "dirichlet", "shards")
RESCALE_EXPONENTS = {"sqrt": 0.5, "linear": 1.0, "none": 0.0}
SELECTIONS = ("random", "shared", "static", "rolling", "importance", "blocks", "pool", "one_way")
TARGETS = ("horizon", "next", "sequence")


def snake_case(name: str) -> str:
    """What a class is called in specs, grids and metrics."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()
