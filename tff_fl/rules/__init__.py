"""The built-in rules, for a builder's `rules`. Each is also an example for one of your own."""

from tff_fl.rules.clip_gradients import ClipGradients
from tff_fl.rules.proximal import Proximal
from tff_fl.rules.scaffold import Scaffold
from tff_fl.rules.weight_decay import WeightDecay

__all__ = ["ClipGradients", "Proximal", "Scaffold", "WeightDecay"]
