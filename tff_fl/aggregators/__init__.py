"""Ways to combine a round's updates, for a builder's `aggregator`. TFF's factories serve too."""

from tff_fl.aggregators.mean import Mean

__all__ = ["Mean"]
