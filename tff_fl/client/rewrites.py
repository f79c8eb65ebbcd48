"""Has a client's model compute some stock layers in another way, on the same weights."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tff_fl._internal import private_api
from tff_fl._internal.stacks import is_keras_own
from tff_fl.slicing.patches import calls_wrapped, replace_innermost_call

_FLOATS_IN_WIDEST_REGISTER = 16
_Conv1D, _Conv2D = tf.keras.layers.Conv1D, tf.keras.layers.Conv2D
_TRANSPOSED = tf.keras.layers.Conv1DTranspose, tf.keras.layers.Conv2DTranspose


def subsample_first(model: tf.keras.Model) -> None:
    """Has strided 1 x 1 layers skip positions, and then convolve at stride 1.

    For a strided 1 x 1 convolution with fewer input channels than a vector register holds, oneDNN's
    kernel gradient writes past its workspace: the process crashes, or the gradient is wrong. So
    does that of a transposed one with as few filters. See
    https://github.com/uxlfoundation/oneDNN/issues/6035.

    A transposed one convolves first, and then spreads its results out.
    """
    for layer in private_api.all_layers(model):
        if (
            isinstance(layer, _Conv1D | _Conv2D)
            and type(layer).convolution_op is _Conv2D.convolution_op
            and layer.data_format == "channels_last"
            and max(layer.kernel_size) == 1 < max(layer.strides)
        ):
            if type(layer) not in _TRANSPOSED:
                layer.convolution_op = functools.partial(_convolve, layer)
            elif layer.filters < _FLOATS_IN_WIDEST_REGISTER:
                layer.call = functools.partial(_spread, layer)


def _convolve(layer: tf.keras.layers.Layer, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    if kernel.shape[-2] >= _FLOATS_IN_WIDEST_REGISTER:
        return type(layer).convolution_op(layer, inputs, kernel)
    positions = (slice(None, None, stride) for stride in layer.strides)
    return tf.nn.convolution(inputs[(..., *positions, slice(None))], kernel)


def _spread(layer: tf.keras.layers.Layer, inputs: tf.Tensor) -> tf.Tensor:
    outputs = tf.einsum("...i,oi->...o", inputs, tf.reshape(layer.kernel, [layer.filters, -1]))
    for axis, stride in enumerate(layer.strides, 1):
        places = tf.range(tf.shape(outputs)[axis] * stride)
        if layer.output_padding is not None:
            places = places[: tf.size(places) - stride + 1 + layer.output_padding[axis - 1]]
        is_hit = tf.reshape(tf.equal(places % stride, 0), [-1] + [1] * (layer.rank - axis + 1))
        outputs = tf.gather(outputs, places // stride, axis=axis) * tf.cast(is_hit, outputs.dtype)
    outputs = tf.ensure_shape(outputs, layer.compute_output_shape(inputs.shape))
    return layer.activation(outputs + layer.bias if layer.use_bias else outputs)


def pooling_first(model: tf.keras.Model) -> contextlib.AbstractContextManager[None]:
    """Within it, max pooling comes before the bias and the ReLU that it follows in the model.

    Neither changes which value is the largest, and both passes then run them on a quarter of the
    values. The result no longer depends on the tensor that the pooling was given, so a model with
    a user's layers, which may differentiate by that tensor, is left alone.
    """
    layers = private_api.all_layers(model)
    pools = [x for x in layers if type(x) is tf.keras.layers.MaxPooling2D]
    is_stock = all(is_keras_own(type(layer)) for layer in layers)
    applies = is_stock and private_api.has_only_cpus() and not tf.executing_eagerly()
    return calls_wrapped([x for x in pools if applies and x.data_format == "channels_last"], _pool)


def _pool(layer: tf.keras.layers.Layer, call: Callable[..., tf.Tensor], inputs: Any) -> tf.Tensor:
    op = inputs.op
    if op.type == "Relu":
        return tf.nn.relu(_pool(layer, call, op.inputs[0]))
    if op.type == "BiasAdd" and op.get_attr("data_format") == b"NHWC":
        return tf.nn.bias_add(_pool(layer, call, op.inputs[0]), op.inputs[1])
    if op.type == "Cast" and (op.inputs[0].dtype, inputs.dtype) == (tf.bfloat16, tf.float32):
        return tf.cast(_pool(layer, call, op.inputs[0]), tf.float32)
    return call(inputs)


_LSTM, _GRU = tf.keras.layers.LSTM, tf.keras.layers.GRU


def speed_up(model: tf.keras.Model) -> None:
    """Runs plain LSTM and GRU layers in fewer ops.

    Keras's loop over the time steps costs more than the arithmetic in it. Any layer or call that is
    not of the plain kind keeps Keras's own code, and so do all on a GPU, where that calls cuDNN.
    """
    if not private_api.has_only_cpus():
        return
    layers = private_api.all_layers(model)
    # A user's layer may differentiate twice through what it holds, which the fused op cannot.
    own = [layer for layer in layers if not is_keras_own(type(layer))]
    in_own = {id(inner) for layer in own for inner in private_api.all_layers(layer)}
    for layer in layers:
        if type(layer) in (_LSTM, _GRU) and id(layer) not in in_own and _is_plain(layer):
            replace_innermost_call(layer, _faster_call(layer))


def _is_plain(layer: tf.keras.layers.RNN) -> bool:
    activations = tf.keras.activations
    return (
        (layer.activation, layer.recurrent_activation) == (activations.tanh, activations.sigmoid)
        and layer.use_bias
        and getattr(layer, "reset_after", True)
        and layer.compute_dtype == layer.variable_dtype == "float32"
        and not (layer.dropout or layer.recurrent_dropout or layer.stateful)
        and not (layer.go_backwards or layer.time_major or layer.return_state)
    )


def _faster_call(layer: tf.keras.layers.RNN) -> Callable[..., Any]:
    keras_call = functools.partial(type(layer).call, layer)

    def call(inputs: Any, mask: Any = None, training: Any = None, initial_state: Any = None) -> Any:
        if (
            not isinstance(inputs, tf.Tensor)
            or initial_state is not None
            or any(each is not None for each in tf.nest.flatten(mask))
            or not inputs.shape[1]
        ):
            return keras_call(inputs, mask=mask, training=training, initial_state=initial_state)
        run = _lstm if type(layer) is _LSTM else _gru
        states = run(layer.cell, tf.transpose(inputs, [1, 0, 2]), layer.return_sequences)
        return tf.transpose(states, [1, 0, 2]) if layer.return_sequences else states

    return call


def _lstm(cell: tf.keras.layers.LSTMCell, x: tf.Tensor, every_step: bool) -> tf.Tensor:
    start, no_peephole = tf.zeros([tf.shape(x)[1], cell.units]), tf.zeros([cell.units])

    def reordered(weight: tf.Tensor) -> tf.Tensor:
        gate_in, forget, candidate, gate_out = tf.split(weight, 4, -1)
        return tf.concat([gate_in, candidate, forget, gate_out], -1)

    # BlockLSTMV2 has Keras's order of the gates, but TensorFlow gives it this op's gradient.
    states = tf.raw_ops.BlockLSTM(
        seq_len_max=tf.constant(x.shape[0], tf.int64),
        x=x,
        cs_prev=start,
        h_prev=start,
        w=reordered(tf.concat([cell.kernel, cell.recurrent_kernel], 0)),
        wci=no_peephole,
        wcf=no_peephole,
        wco=no_peephole,
        b=reordered(cell.bias),
        forget_bias=0,
        cell_clip=-1,
    ).h
    return states if every_step else states[-1]


def _gru(cell: tf.keras.layers.GRUCell, x: tf.Tensor, every_step: bool) -> tf.Tensor:
    input_bias, recurrent_bias = tf.unstack(cell.bias)
    inputs = tf.nn.bias_add(tf.matmul(tf.reshape(x, [-1, x.shape[2]]), cell.kernel), input_bias)
    inputs = tf.reshape(inputs, [x.shape[0], -1, 3 * cell.units])
    states = _gru_states(inputs, tf.convert_to_tensor(cell.recurrent_kernel), recurrent_bias)
    return states if every_step else states[-1]


@tf.custom_gradient
def _gru_states(inputs: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> Any:
    """Each step's state, from the products of the inputs. Time is the first axis.

    TensorFlow's own gradient of the loop would store every op's result, and take some thirty ops
    for a step. This one takes six, since it does all that it can for all steps at once.
    """
    units = kernel.shape[0]
    start = tf.zeros([tf.shape(inputs)[1], units])

    def step(before: Any, given: tf.Tensor) -> tuple[tf.Tensor, ...]:
        state = before[0]
        keep, reset, recalled = tf.split(tf.nn.bias_add(tf.matmul(state, kernel), bias), 3, 1)
        keep_in, reset_in, candidate_in = tf.split(given, 3, 1)
        keep, reset = tf.sigmoid(keep_in + keep), tf.sigmoid(reset_in + reset)
        candidate = tf.tanh(candidate_in + reset * recalled)
        return candidate + keep * (state - candidate), keep, reset, recalled, candidate

    states, keep, reset, recalled, candidate = tf.scan(
        step, inputs, (start,) * 5, parallel_iterations=1
    )

    def gradients(by_output: tf.Tensor) -> tuple[tf.Tensor, ...]:
        before = tf.concat([start[tf.newaxis], states[:-1]], 0)
        # How a state moves with the three sums of its step.
        by_candidate = (1 - keep) * (1 - candidate * candidate)
        by_keep = (before - candidate) * keep * (1 - keep)
        by_recalled = by_candidate * reset
        by_reset = by_recalled * recalled * (1 - reset)
        slopes = tf.concat([by_keep, by_reset, by_recalled], 2)
        transposed = tf.transpose(kernel)

        def step_back(later: Any, own: Any) -> tuple[tf.Tensor, ...]:
            direct, slope, kept = own
            total = direct + later[0]
            sums = tf.concat([total] * 3, 1) * slope
            return total * kept + tf.matmul(sums, transposed), total, sums

        _, totals, sums = tf.scan(
            step_back,
            (tf.convert_to_tensor(by_output), slopes, keep),
            (start, start, slopes[0]),
            parallel_iterations=1,
            reverse=True,
        )
        flat = tf.reshape(sums, [-1, 3 * units])
        return (
            tf.concat([sums[..., : 2 * units], totals * by_candidate], 2),
            tf.matmul(tf.reshape(before, [-1, units]), flat, transpose_a=True),
            tf.reduce_sum(flat, 0),
        )

    return states, gradients
