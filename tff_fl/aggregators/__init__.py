"""Ways to combine a round's updates, for a builder's `aggregator`. TFF's factories serve too."""

from tff_fl.aggregators.geometric_median import GeometricMedian
from tff_fl.aggregators.krum import Krum
from tff_fl.aggregators.mean import Mean
from tff_fl.aggregators.ranks import Median, TrimmedMean
from tff_fl.aggregators.secure_sum import SecureSum

__all__ = ["GeometricMedian", "Krum", "Mean", "Median", "SecureSum", "TrimmedMean"]
