"""Converts Keras 3's models, losses and metrics to `tf.keras`, for TFF. See docs/keras.md.

`copying` walks a model's `graph`, and makes a Keras 2 layer for each of its `layers` and TensorFlow
ops for its `operations`. `agreement` runs both models on random inputs, once for each architecture.
"""

from tff_fl.keras_3.measures import converted_loss, converted_metric, converted_metric_or_maker
from tff_fl.keras_3.models import converted, is_model, source_weights
from tff_fl.keras_3.refusals import mix_ups_explained, require_unmixed

__all__ = [
    "converted",
    "converted_loss",
    "converted_metric",
    "converted_metric_or_maker",
    "is_model",
    "mix_ups_explained",
    "require_unmixed",
    "source_weights",
]
