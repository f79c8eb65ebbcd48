"""The round loop: evaluation, checkpoints, metrics and progress. See docs/runs.md."""

from tff_fl.training.results import Result
from tff_fl.training.start import run

__all__ = ["Result", "run"]
