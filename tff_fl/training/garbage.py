"""Frees the Keras models that a run built for one purpose."""

import gc
from typing import Any

import numpy as np
import tensorflow as tf

_WORTH_A_COLLECTION = 2**22  # Values in a model. A collection takes about a third of a second.


def free_models_like(weights: Any) -> None:
    """A model refers to itself, and Python, which counts objects and not bytes, is in no hurry."""
    if sum(np.prod(weight.shape) for weight in tf.nest.flatten(weights)) > _WORTH_A_COLLECTION:
        gc.collect()
