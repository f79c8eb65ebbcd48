"""The common `keras.ops` as TensorFlow ops, by the name of the class that stands for each.

Where there is a choice, they are the ops that slicing has rules for.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tff_fl._internal.stacks import keras_3_internals
from tff_fl.keras_3.graph import kind_of
from tff_fl.keras_3.refusals import NoCounterpartError

Function = Callable[..., Any]

_ABSENT = "123"  # Labels for rows, terms and columns where the equation has none.


def _hard_sigmoid(x: Any) -> Any:
    return tf.nn.relu6(x + 3.0) / 6.0


UNARY: dict[str, Function] = {
    **{
        name: getattr(tf.math, name.lower())
        for name in [
            "Abs",
            "Ceil",
            "Cos",
            "Cosh",
            "Erf",
            "Exp",
            "Expm1",
            "Floor",
            "Log",
            "Log1p",
            "Negative",
            "Reciprocal",
            "Rsqrt",
            "Sigmoid",
            "Sign",
            "Sin",
            "Sinh",
            "Softplus",
            "Sqrt",
            "Square",
            "Tan",
            "Tanh",
        ]
    },
    "Absolute": tf.abs,
    "Arctan": tf.atan,
    "Copy": tf.identity,
    "HardSigmoid": _hard_sigmoid,
    "HardSilu": lambda x: x * _hard_sigmoid(x),
    "HardTanh": lambda x: tf.clip_by_value(x, -1.0, 1.0),
    "LogSigmoid": lambda x: -tf.math.softplus(-x),
    "LogicalNot": tf.logical_not,
    "Mish": lambda x: x * tf.tanh(tf.math.softplus(x)),
    "OnesLike": tf.ones_like,
    "Relu": tf.nn.relu,
    "Relu6": tf.nn.relu6,
    "Selu": tf.nn.selu,
    "Silu": lambda x: x * tf.sigmoid(x),
    "Softsign": tf.nn.softsign,
    "StopGradient": tf.stop_gradient,
    "TanhShrink": lambda x: x - tf.tanh(x),
    "ZerosLike": tf.zeros_like,
}
# Keras 3 brings both operands to the type of the result.
_ARITHMETIC: dict[str, Function] = {
    "Add": tf.add,
    "Divide": tf.truediv,
    "DivideNoNan": tf.math.divide_no_nan,
    "FloorDivide": tf.math.floordiv,
    "LogicalAnd": tf.logical_and,
    "LogicalOr": tf.logical_or,
    "Matmul": tf.matmul,
    "Maximum": tf.maximum,
    "Minimum": tf.minimum,
    "Mod": tf.math.floormod,
    "Multiply": tf.multiply,
    "Power": tf.pow,
    "Subtract": tf.subtract,
    "TrueDivide": tf.truediv,
}
_COMPARISONS: dict[str, Function] = {
    "Equal": tf.equal,
    "Greater": tf.greater,
    "GreaterEqual": tf.greater_equal,
    "Less": tf.less,
    "LessEqual": tf.less_equal,
    "NotEqual": tf.not_equal,
}
_REDUCTIONS: dict[str, Function] = {
    "All": tf.reduce_all,
    "Amax": tf.reduce_max,
    "Amin": tf.reduce_min,
    "Any": tf.reduce_any,
    "Logsumexp": tf.reduce_logsumexp,
    "Max": tf.reduce_max,
    "Mean": tf.reduce_mean,
    "Min": tf.reduce_min,
    "Prod": tf.reduce_prod,
    "Std": tf.math.reduce_std,
    "Sum": tf.reduce_sum,
    "Var": tf.math.reduce_variance,
}


def _permuted(x: Any, move: Function, *axes: Any) -> Any:
    """Applies one of NumPy's functions that reorder axes."""
    sizes = move(np.broadcast_to(0, range(1, x.shape.rank + 1)), *axes).shape
    return tf.transpose(x, perm=[size - 1 for size in sizes])


def _split(op: Any, x: Any) -> Any:
    if isinstance(cuts := op.indices_or_sections, int):
        return tf.split(x, cuts, axis=op.axis)
    return tf.split(x, [*np.diff([0, *cuts]).tolist(), -1], axis=op.axis)


def _normalize(op: Any, x: Any) -> Any:
    if op.order != 2:
        raise NoCounterpartError(f"has order={op.order}", "Divide by the norm yourself")
    epsilon = 1e-7 if op.epsilon is None else op.epsilon
    return tf.math.l2_normalize(x, axis=op.axis, epsilon=epsilon**2)


def _pad(op: Any, x: Any, constant_values: Any = None) -> Any:
    widths = np.broadcast_to(op.pad_width, (x.shape.rank, 2)).tolist()
    return tf.pad(x, paddings=widths, mode=op.mode.upper(), constant_values=constant_values or 0)


def _take(op: Any, x: Any, indices: Any) -> Any:
    if op.axis is None or not is_symbolic(x) or is_symbolic(indices):
        raise NoCounterpartError("has no axis or no fixed indices", "Use an Embedding")
    size = x.shape[op.axis]
    return tf.gather(x, np.mod(indices, size).tolist() if size else indices, axis=op.axis)


def _rectified(op: Any, x: Any) -> Any:
    return tf.keras.layers.ReLU(op.max_value, op.negative_slope, op.threshold, dtype=x.dtype)(x)


def _gated(op: Any, x: Any) -> Any:
    values, gates = tf.split(x, 2, axis=op.axis)
    return values * tf.sigmoid(gates)


def _softmax(op: Any, x: Any) -> Any:
    """Applies softmax, if possible as an activation, which leaves its logits for the loss."""
    if op.axis in (-1, x.shape.rank - 1):
        return tf.keras.layers.Activation("softmax", dtype=x.dtype)(x)
    axes = list(range(x.shape.rank)) if op.axis is None else op.axis
    return tf.keras.layers.Softmax(axes, dtype=x.dtype)(x)


def _subscript(op: Any, x: Any, key: Any) -> Any:
    """Indexes `x` with any ellipsis spelt out, since Keras 2 cannot save one."""
    items = list(key) if isinstance(key, tuple | list) else [key]
    skipped = x.shape.rank - sum(item is not None and item is not ... for item in items)
    return x[
        tuple(y for item in items for y in ([slice(None)] * skipped if item is ... else [item]))
    ]


def _dot(x1: Any, x2: Any) -> Any:
    if len(x1.shape) < 2 or len(x2.shape) != 2:
        raise NoCounterpartError("has no matrix as its second operand", "Use matmul")
    return tf.matmul(x1, x2)


def _resize(op: Any, images: Any) -> Any:
    if op.crop_to_aspect_ratio or op.pad_to_aspect_ratio:
        raise NoCounterpartError("keeps the aspect ratio", "Use the layer Resizing")
    return tf.image.resize(images, list(op.size), op.interpolation, antialias=op.antialias)


def _tile(op: Any, x: Any) -> Any:
    counts = np.ravel(op.repeats).tolist()
    return tf.tile(x, [1] * (x.shape.rank - len(counts)) + counts)


# Each takes the op, which holds its settings, and its arguments.
_WITH_SETTINGS: dict[str, Function] = {
    "Clip": lambda op, x: tf.clip_by_value(x, op.x_min, op.x_max),
    "Cumsum": lambda op, x: tf.cumsum(x, axis=op.axis),
    "Elu": lambda op, x: tf.keras.layers.ELU(op.alpha, dtype=x.dtype)(x),
    "ExpandDims": lambda op, x: tf.expand_dims(x, axis=op.axis),
    "Flip": lambda op, x: tf.reverse(x, axis=np.ravel(op.axis).tolist()),
    "Gelu": lambda op, x: tf.nn.gelu(x, approximate=op.approximate),
    "GetItem": _subscript,
    "Glu": _gated,
    "LeakyRelu": lambda op, x: tf.nn.leaky_relu(x, alpha=op.negative_slope),
    "LogSoftmax": lambda op, x: tf.nn.log_softmax(x, axis=op.axis),
    "Moveaxis": lambda op, x: _permuted(x, np.moveaxis, op.source, op.destination),
    "Normalize": _normalize,
    "Pad": _pad,
    "ReLU": _rectified,
    "Repeat": lambda op, x: tf.repeat(x, op.repeats, axis=op.axis),
    "Reshape": lambda op, x: tf.reshape(x, list(op.newshape)),
    "Resize": _resize,
    "Roll": lambda op, x: tf.roll(x, op.shift, op.axis),
    "Softmax": _softmax,
    "Split": _split,
    "Squeeze": lambda op, x: tf.squeeze(x, axis=op.axis),
    "Swapaxes": lambda op, x: _permuted(x, np.swapaxes, op.axis1, op.axis2),
    "Take": _take,
    "Tile": _tile,
    "Transpose": lambda op, x: _permuted(x, np.transpose, op.axes),
    "Unstack": lambda op, x: tf.unstack(x, op.num, axis=op.axis),
}
# Each also takes a function that brings an operand to the type of the result.
_WITH_TYPES: dict[str, Function] = {
    "Argmax": lambda op, to, x: to(_kept(op, tf.argmax(x, axis=op.axis))),
    "Argmin": lambda op, to, x: to(_kept(op, tf.argmin(x, axis=op.axis))),
    "Cast": lambda op, to, x: tf.identity(x) if (y := to(x)) is x else y,
    "Concatenate": lambda op, to, xs: tf.concat(list(map(to, xs)), axis=op.axis),
    "ConvertToTensor": lambda op, to, x: tf.identity(to(x)),
    "Dot": lambda op, to, x1, x2: _dot(to(x1), to(x2)),
    "Einsum": lambda op, to, *xs: _einsum(op.subscripts, *map(to, xs)),
    "OneHot": lambda op, to, x: to(tf.one_hot(_as("int32", x), op.num_classes, axis=op.axis)),
    "Stack": lambda op, to, x: tf.stack(list(map(to, x)), axis=op.axis),
    "Where": lambda op, to, condition, x1, x2: tf.where(_as("bool", condition), to(x1), to(x2)),
}
KNOWN = {*UNARY, *_ARITHMETIC, *_COMPARISONS, *_REDUCTIONS, *_WITH_SETTINGS, *_WITH_TYPES}


def applied(op: Any, dtype: str, /, *args: Any, **kwargs: Any) -> Any:
    """Applies the counterpart of a Keras 3 op to Keras 2's tensors. `dtype` is the result's."""
    kind, to = kind_of(op) or "", functools.partial(_as, dtype)
    if kind not in KNOWN:
        raise NoCounterpartError("is not among the ops that are converted", "Use other ops")
    operands = [*args, *kwargs.values()]
    if kind in UNARY:
        return UNARY[kind](to(*operands))
    if kind in _ARITHMETIC:
        return _binary(_ARITHMETIC[kind], dtype, *operands)
    if kind in _COMPARISONS:
        types = [tf.as_dtype(x.dtype).name if hasattr(x, "dtype") else type(x) for x in operands]
        common = keras_3_internals("backend.common.dtypes").result_type(*types)
        return _binary(_COMPARISONS[kind], common, *operands)
    if kind in _REDUCTIONS:
        if getattr(op, "initial", None) is not None:
            raise NoCounterpartError("has an initial value", "Apply maximum or minimum after it")
        return _REDUCTIONS[kind](to(*operands), axis=op.axis, keepdims=op.keepdims)
    if kind in _WITH_TYPES:
        return _WITH_TYPES[kind](op, to, *args, **kwargs)
    return _WITH_SETTINGS[kind](op, *args, **kwargs)


def _binary(function: Function, dtype: str, first: Any, second: Any) -> Any:
    first, second = _as(dtype, first), _as(dtype, second)
    if not is_symbolic(first) and dtype != "float32":  # A file has no type for a first constant.
        first = tf.zeros_like(second) + first
    return function(first, second)


def _as(dtype: str, x: Any) -> Any:
    if is_symbolic(x):
        return x if x.dtype == dtype else tf.cast(x, dtype)
    array = np.asarray(x).astype(tf.as_dtype(dtype).as_numpy_dtype)
    return tf.constant(array) if array.ndim else array.item()


def _kept(op: Any, reduced: Any) -> Any:
    if op.axis is None:
        raise NoCounterpartError("has no axis", "Give it one")
    return tf.expand_dims(reduced, axis=op.axis) if op.keepdims else reduced


def is_symbolic(x: Any) -> bool:
    return tf.is_tensor(x) and not isinstance(x, tf.__internal__.EagerTensor)


def _einsum(equation: str, *operands: Any) -> Any:
    given, arrow, result = equation.replace(" ", "").partition("->")
    labels = given.split(",")
    if not arrow or len(labels) != 2 or any(len(set(each)) < len(each) for each in labels):
        raise NoCounterpartError(
            f"has the equation {equation}",
            "Give two operands and the result, and name each of their axes once, with no ellipsis",
        )
    first, second = labels
    choices = (
        [x for x in first if x not in second and x in result],
        [x for x in first if x in second and x not in result],
        [x for x in second if x not in first and x in result],
    )
    row, term, column = (
        [absent, *found][-1] for absent, found in zip(_ABSENT, choices, strict=True)
    )
    batch = [x for x in dict.fromkeys(first + second) if x not in (row, term, column)]
    product = tf.matmul(
        _arranged(operands[0], first, [*batch, row, term]),
        _arranged(operands[1], second, [*batch, term, column]),
    )
    axes = [*batch, row, column]
    if summed := [at for at, x in enumerate(axes) if x not in result]:
        product = tf.reduce_sum(product, axis=summed)
    return _arranged(product, "".join(x for x in axes if x in result), list(result))


def _arranged(tensor: Any, labels: str, order: list[str]) -> Any:
    """Puts a tensor's axes in this order, with one of size 1 for each label that it lacks."""
    permutation = [labels.index(x) for x in order if x in labels]
    if permutation != sorted(permutation):
        tensor = tf.transpose(tensor, perm=permutation)
    for at, label in enumerate(order):
        if label not in labels:
            tensor = tf.expand_dims(tensor, axis=at)
    return tensor
