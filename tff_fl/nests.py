"""Names for the structures that `tf.nest` takes apart, for the public signatures."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

Array: TypeAlias = np.ndarray | tf.Tensor | tf.Variable
Tensors: TypeAlias = "tf.Tensor | float | Sequence[Tensors] | Mapping[str, Tensors]"
Specs: TypeAlias = "tf.TypeSpec | Sequence[Specs] | Mapping[str, Specs]"
