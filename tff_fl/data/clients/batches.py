"""The cheapest `tf.data.Dataset` over arrays that are already in their final order.

A round builds and reads a dataset per client, and for a small model `tf.data`'s overhead outweighs
the training. So this uses three raw ops, which skip the Python wrappers' type inference, and cuts
batches as views of one tensor, where `from_tensor_slices` would copy example by example.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tff_fl import dataset_options, eager


def batched_spec(x: np.ndarray, y: np.ndarray) -> tuple[tf.TensorSpec, tf.TensorSpec]:
    return (
        tf.TensorSpec((None, *x.shape[1:]), x.dtype),
        tf.TensorSpec((None, *y.shape[1:]), y.dtype),
    )


def cut_into_batches(
    x: np.ndarray, y: np.ndarray, sizes: Sequence[int], spec: tuple[tf.TensorSpec, tf.TensorSpec]
) -> tf.data.Dataset:
    """Consecutive batches whose sizes cycle through `sizes` until the rows run out."""
    # Plain numbers and ready tensors keep these calls on TensorFlow's fast path.
    shapes = [part.shape.as_list() for part in spec]
    types = [part.dtype.as_datatype_enum for part in spec]
    signature = {"output_shapes": shapes, "output_types": types}
    components = [eager.adopted(x), eager.adopted(y)]  # Callers give arrays of their own making.
    whole = tf.raw_ops.TensorDataset(components=components, output_shapes=shapes)
    batches = tf.raw_ops.RebatchDatasetV2(
        input_dataset=whole,
        batch_sizes=eager.adopted(np.asarray(sizes, np.int64)),
        drop_remainder=eager.adopted(np.asarray(False)),
        **signature,
    )
    plain = tf.raw_ops.OptionsDataset(
        input_dataset=batches, serialized_options=dataset_options.without_tuning(), **signature
    )
    return tf.data.experimental.from_variant(plain, spec)


def gather_batches(
    x: np.ndarray,
    y: np.ndarray,
    order: np.ndarray,
    sizes: Sequence[int],
) -> tf.data.Dataset:
    """Like `cut_into_batches(x[order], y[order], ...)`, but it holds each example only once."""
    whole = eager.adopted(x), eager.adopted(y)
    places = cut_into_batches(order, order, sizes, batched_spec(order, order))
    return places.map(lambda rows, _: tuple(tf.gather(part, rows) for part in whole))
