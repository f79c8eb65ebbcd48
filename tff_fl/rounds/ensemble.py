"""Converts between the blocks that clients train and the one model that is their ensemble."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tff_fl.local.model_spec import ModelWeights
from tff_fl.rounds.tiers import Tiers


class Ensemble:
    def __init__(self, tiers: Tiers) -> None:
        self._factors = tiers.spec.from_keras_order(tiers.plans[0].ensemble_factors(tiers.rescale))

    def joined(self, blocks: ModelWeights) -> ModelWeights:
        return self._scaled(blocks, lambda factor: factor)

    def parted(self, ensemble: ModelWeights) -> ModelWeights:
        """Undoes `joined` on every entry that some block holds."""
        return self._scaled(ensemble, lambda factor: 1 / np.where(factor, factor, 1))

    def _scaled(self, weights: ModelWeights, by: Callable[[np.ndarray], Any]) -> ModelWeights:
        def scaled(weight: tf.Tensor, factor: np.ndarray) -> tf.Tensor:
            weight = tf.convert_to_tensor(weight)
            if not weight.dtype.is_floating or (factor == 1).all():
                return weight
            return weight * tf.constant(by(factor), weight.dtype)

        return ModelWeights(
            *(list(map(scaled, *pair)) for pair in zip(weights, self._factors, strict=True))
        )
