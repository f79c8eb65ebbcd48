"""A layer with a change of low rank to each of its kernels: LoRA (Hu et al. 2022)."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tff_fl._internal import attributes

layers = tf.keras.layers
RANK = "adapter_rank"  # The group of units that all of a model's adapters share.
_CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
_PLACE = ("kernel_size", "strides", "padding", "dilation_rate")
KERNELS = {
    **dict.fromkeys([layers.Dense, layers.EinsumDense, layers.MultiHeadAttention], "kernel"),
    **dict.fromkeys(_CONVOLUTIONS, "kernel"),
    **dict.fromkeys(
        [layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose], "kernel"
    ),
    **dict.fromkeys([layers.DepthwiseConv1D, layers.DepthwiseConv2D], "depthwise_kernel"),
    **dict.fromkeys([layers.SeparableConv1D, layers.SeparableConv2D], "pointwise_kernel"),
}


@tf.keras.utils.register_keras_serializable("tff_fl")
class Adapter(tf.keras.layers.Wrapper):
    """Computes as `layer` would with `kernel + down @ up`, each read as a matrix.

    Where it can, it runs the factors beside the kernel, and so needs no second tensor of that size.
    """

    def __init__(self, layer: tf.keras.layers.Layer, rank: int, **kwargs: Any) -> None:
        super().__init__(layer, autocast=False, **kwargs)
        self.rank, self.supports_masking = rank, layer.supports_masking
        self.downs: list[Any] = []
        self.ups: list[Any] = []

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"rank": self.rank}

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self.layer.compute_output_shape(input_shape)

    def call(
        self, inputs: Any, *args: Any, mask: Any = None, training: Any = None, **kwargs: Any
    ) -> Any:
        """Runs the inner layer with the factors. Keras hands it `mask` and `training` itself."""
        if not self.ups:
            self.layer(inputs, *args, **kwargs)  # Attention makes its kernels in its first call.
            with tf.init_scope():
                for target in self._targets():
                    self._add_factors(target)
        adapted = self._beside if self._runs_beside else self._within
        parts = zip(self._targets(), self.downs, self.ups, strict=True)
        calls = [(x, "call", functools.partial(adapted, x, x.call, *own)) for x, *own in parts]
        with attributes.replaced(calls):
            return self.layer(inputs, *args, **kwargs)

    def changes(self) -> Iterator[tuple[tf.Variable, np.ndarray]]:
        """Each kernel, and what the factors add to it."""
        for target, down, up in zip(self._targets(), self.downs, self.ups, strict=True):
            left, right = (factor.kernel.numpy() for factor in (down, up))
            product = left.reshape(-1, self.rank) @ right.reshape(self.rank, -1)
            yield self._kernel(target), product.reshape(self._kernel(target).shape)

    @property
    def _is_attention(self) -> bool:
        return isinstance(self.layer, layers.MultiHeadAttention)

    @property
    def _is_plain_convolution(self) -> bool:
        return type(self.layer) in _CONVOLUTIONS and self.layer.groups == 1

    @property
    def _runs_beside(self) -> bool:
        return type(self.layer) is layers.Dense or self._is_attention or self._is_plain_convolution

    def _targets(self) -> list[Any]:
        if self._is_attention:
            return [part for part in self.layer.submodules if isinstance(part, layers.EinsumDense)]
        return [self.layer]

    def _kernel(self, target: Any) -> tf.Variable:
        return getattr(target, KERNELS[type(target)])

    def _rows(self, target: Any) -> tuple[int, ...]:
        """The kernel's leading axes, which are the rows of its matrix."""
        shape = tuple(self._kernel(target).shape)
        if self._is_attention:
            return shape[:2] if target.name == "attention_output" else shape[:1]
        return shape[:-2] if KERNELS[type(target)] == "depthwise_kernel" else shape[:-1]

    def _add_factors(self, target: Any) -> None:
        name = f"{self.name}_{target.name}" if self._is_attention else self.name
        rows = self._rows(target)
        columns = self._kernel(target).shape.num_elements() // math.prod(rows)
        common = {"use_bias": False, "dtype": target.dtype_policy}
        # A unit of the rank starts with the scale of the layer's input.
        first = common | {"name": f"{name}_down", "kernel_initializer": "lecun_uniform"}
        second = common | {"name": f"{name}_up", "kernel_initializer": "zeros"}
        if self._is_plain_convolution:
            kind, order = type(target), {"data_format": target.data_format}
            down = kind(
                self.rank, **{key: getattr(target, key) for key in _PLACE}, **order, **first
            )
            up = kind(columns, 1, **order, **second)
            _build(down, rows[-1], target.rank)
            _build(up, self.rank, target.rank)
        else:
            down, up = layers.Dense(self.rank, **first), layers.Dense(columns, **second)
            _build(down, math.prod(rows))
            _build(up, self.rank)
        self.downs.append(down)
        self.ups.append(up)

    def _beside(self, target: Any, call: Callable[..., Any], down: Any, up: Any, x: Any) -> Any:
        activation = target.activation

        def changed(y: tf.Tensor) -> tf.Tensor:
            if self._is_attention:
                flat = tf.reshape(x, [-1, math.prod(self._rows(target))])
                return activation(y + tf.reshape(up(down(flat)), tf.shape(y)))
            return activation(y + up(down(x)))

        with attributes.replaced([(target, "activation", changed)]):
            return call(x)

    def _within(self, target: Any, call: Callable[..., Any], down: Any, up: Any, x: Any) -> Any:
        kernel = tf.convert_to_tensor(self._kernel(target))
        change = tf.reshape(up(tf.convert_to_tensor(down.kernel)), kernel.shape)
        with attributes.replaced([(target, KERNELS[type(target)], kernel + change)]):
            return call(x)


def _build(factor: Any, channels: int, dimensions: int = 0) -> None:
    space = [None] * dimensions
    is_first = getattr(factor, "data_format", "") == "channels_first"
    with tf.name_scope(factor.name):
        factor.build([None, channels, *space] if is_first else [None, *space, channels])
