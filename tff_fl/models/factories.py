"""The Keras models of federated learning papers, with checks that the data's shape fits each."""

from collections.abc import Sequence

import tensorflow as tf

from tff_fl._internal.checks import is_integer

layers = tf.keras.layers


_LARGEST_SMALL_IMAGE = 64

_RECURRENT_UNITS = 64

_WORD_UNITS = 64


def cnn(input_shape: Sequence[int], num_classes: int) -> tf.keras.Model:
    """The CNN of McMahan et al. 2017. Hidden layers: `conv_1`, `conv_2`, `dense`."""
    return _classifier(
        "cnn",
        _checked_image_shape("cnn", input_shape, smallest=4),
        num_classes,
        layers.Conv2D(32, 5, padding="same", activation="relu", name="conv_1"),
        layers.MaxPooling2D(name="pool_1"),
        layers.Conv2D(64, 5, padding="same", activation="relu", name="conv_2"),
        layers.MaxPooling2D(name="pool_2"),
        layers.Flatten(name="flatten"),
        layers.Dense(512, activation="relu", name="dense"),
    )


def cnn_dropout(input_shape: Sequence[int], num_classes: int) -> tf.keras.Model:
    """The CNN of Reddi et al. 2021. Hidden layers: `conv_1`, `conv_2`, `dense`."""
    return _classifier(
        "cnn_dropout",
        _checked_image_shape("cnn_dropout", input_shape, smallest=6),
        num_classes,
        layers.Conv2D(32, 3, activation="relu", name="conv_1"),
        layers.Conv2D(64, 3, activation="relu", name="conv_2"),
        layers.MaxPooling2D(name="pool"),
        layers.Dropout(0.25, name="dropout_1"),
        layers.Flatten(name="flatten"),
        layers.Dense(128, activation="relu", name="dense"),
        layers.Dropout(0.5, name="dropout_2"),
    )


def cnn_batch_norm(input_shape: Sequence[int], num_classes: int) -> tf.keras.Model:
    """Three normalised convolutions of 32, 64 and 128 filters: `conv_1`, `conv_2`, `conv_3`."""
    shape, stack = _checked_image_shape("cnn_batch_norm", input_shape, smallest=8), []
    for n, filters in enumerate((32, 64, 128), 1):
        stack += [
            layers.Conv2D(filters, 3, padding="same", use_bias=False, name=f"conv_{n}"),
            layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=f"norm_{n}"),
            layers.MaxPooling2D(name=f"pool_{n}"),
            layers.ReLU(name=f"relu_{n}"),
        ]
    return _classifier("cnn_batch_norm", shape, num_classes, *stack, layers.Flatten(name="flatten"))


def cnn_wide(input_shape: Sequence[int], num_classes: int) -> tf.keras.Model:
    """FedEcover's CNN, which maps pixels to -1..1. Hidden layers: `conv_1`, `conv_2`, `dense`."""
    return _classifier(
        "cnn_wide",
        _checked_image_shape("cnn_wide", input_shape, smallest=4),
        num_classes,
        layers.Rescaling(2, -1, name="centre"),
        layers.Conv2D(64, 3, padding="same", activation="relu", name="conv_1"),
        layers.MaxPooling2D(name="pool_1"),
        layers.Conv2D(128, 3, padding="same", activation="relu", name="conv_2"),
        layers.MaxPooling2D(name="pool_2"),
        layers.Flatten(name="flatten"),
        layers.Dense(2048, activation="relu", name="dense"),
    )


def two_nn(input_shape: Sequence[int], num_classes: int) -> tf.keras.Model:
    """The 2NN of McMahan et al. 2017: `dense_1` and `dense_2`, of 200 units each."""
    return _dense_stack("two_nn", (200, 200), input_shape, num_classes)


def mlp(input_shape: Sequence[int], num_classes: int) -> tf.keras.Model:
    """A smaller network for tables: `dense_1` of 128 units and `dense_2` of 64."""
    return _dense_stack("mlp", (128, 64), input_shape, num_classes)


def _dense_stack(
    name: str, widths: Sequence[int], input_shape: Sequence[int], num_classes: int
) -> tf.keras.Model:
    shape = _checked_shape(name, "input_shape", input_shape)
    hidden = (layers.Dense(width, "relu", name=f"dense_{n}") for n, width in enumerate(widths, 1))
    return _classifier(name, shape, num_classes, layers.Flatten(name="flatten"), *hidden)


def _classifier(
    name: str, shape: Sequence[int], num_classes: int, *hidden: tf.keras.layers.Layer
) -> tf.keras.Model:
    logits = layers.Dense(_checked_classes(name, num_classes), name="logits")
    return tf.keras.Sequential([layers.Input(shape, name="x"), *hidden, logits], name=name)


def resnet18(input_shape: Sequence[int], num_classes: int) -> tf.keras.Model:
    """ResNet-18 (He et al. 2016), with BatchNorm, for images with any number of channels.

    Images of up to 64 pixels a side get the usual CIFAR stem, one 3x3 convolution, since ImageNet's
    would discard most of their pixels. Larger ones get ImageNet's: 7x7 at stride 2, then pooling.
    Hidden layers: `stem_conv`, and `stage_S_block_B_conv_1`, `..._conv_2` and `..._shortcut_conv`.
    """
    return _resnet("resnet18", (2, 2, 2, 2), input_shape, num_classes)


def resnet34(input_shape: Sequence[int], num_classes: int) -> tf.keras.Model:
    """ResNet-34, with the stems and the layers' names of `resnet18`."""
    return _resnet("resnet34", (3, 4, 6, 3), input_shape, num_classes)


def resnet20_strided(input_shape: Sequence[int], num_classes: int) -> tf.keras.Model:
    """The CIFAR ResNet-20 of He et al. 2016, made affordable on a CPU by a stem of stride 2.

    Its three stages have 16, 32 and 64 filters. The shortcuts and names are those of `resnet18`.
    """
    return _resnet("resnet20_strided", (3, 3, 3), input_shape, num_classes, 16, small_stride=2)


def _resnet(
    name: str,
    blocks_per_stage: Sequence[int],
    input_shape: Sequence[int],
    num_classes: int,
    filters: int = 64,
    small_stride: int = 1,
) -> tf.keras.Model:
    shape = _checked_image_shape(name, input_shape, smallest=1)
    classes = _checked_classes(name, num_classes)
    images = layers.Input(shape, name="x")
    x = _stem(images, filters, small_stride)
    for stage, blocks in enumerate(blocks_per_stage):
        for block in range(blocks):
            stride = 2 if stage > 0 and block == 0 else 1
            x = _block(x, filters * 2**stage, stride, f"stage_{stage + 1}_block_{block + 1}")
    x = layers.GlobalAveragePooling2D(name="pool")(x)
    return tf.keras.Model(images, layers.Dense(classes, name="logits")(x), name=name)


def _stem(images: tf.Tensor, filters: int, small_stride: int) -> tf.Tensor:
    small = max(images.shape[1:3]) <= _LARGEST_SMALL_IMAGE
    size, stride = (3, small_stride) if small else (7, 2)
    x = _normalized_conv(images, filters, size, stride, "stem_conv")
    x = layers.ReLU(name="stem_relu")(x)
    return x if small else layers.MaxPooling2D(3, 2, padding="same", name="stem_pool")(x)


def _block(x: tf.Tensor, filters: int, stride: int, name: str) -> tf.Tensor:
    y = _normalized_conv(x, filters, 3, stride, f"{name}_conv_1")
    y = layers.ReLU(name=f"{name}_relu_1")(y)
    y = _normalized_conv(y, filters, 3, 1, f"{name}_conv_2")
    if stride > 1:
        x = _normalized_conv(x, filters, 1, stride, f"{name}_shortcut_conv")
    return layers.ReLU(name=f"{name}_relu_2")(layers.Add(name=f"{name}_add")([y, x]))


def _normalized_conv(x: tf.Tensor, filters: int, size: int, stride: int, name: str) -> tf.Tensor:
    x = layers.Conv2D(
        filters, size, stride, "same", use_bias=False, kernel_initializer="he_normal", name=name
    )(x)
    # Keras's momentum of 0.99 would leave the statistics far behind in a client's few steps.
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=f"{name}_norm")(x)


def gru(input_shape: Sequence[int], output_shape: Sequence[int]) -> tf.keras.Model:
    """Maps (window, features) to (targets,) or (window, targets) through `gru_1` and `gru_2`."""
    return _recurrent_stack("gru", layers.GRU, input_shape, output_shape)


def lstm(input_shape: Sequence[int], output_shape: Sequence[int]) -> tf.keras.Model:
    """Maps (window, features) to (targets,) or (window, targets) through `lstm_1` and `lstm_2`."""
    return _recurrent_stack("lstm", layers.LSTM, input_shape, output_shape)


def _recurrent_stack(
    name: str, layer_class: type, input_shape: Sequence[int], output_shape: Sequence[int]
) -> tf.keras.Model:
    inputs = _checked_shape(name, "input_shape", input_shape)
    outputs = _checked_shape(name, "output_shape", output_shape)
    if len(inputs) != 2:
        raise ValueError(f"{name} needs input_shape (window, features), and got {inputs}.")
    if outputs[:-1] not in ((), inputs[:1]):
        raise ValueError(
            f"{name} needs output_shape (targets,), or ({inputs[0]}, targets) for a whole "
            f"sequence, and got {outputs}."
        )
    return tf.keras.Sequential(
        [
            layers.Input(inputs, name="x"),
            layer_class(_RECURRENT_UNITS, return_sequences=True, name=f"{name}_1"),
            layer_class(_RECURRENT_UNITS, return_sequences=len(outputs) == 2, name=f"{name}_2"),
            layers.Dense(outputs[-1], name="forecast"),
        ],
        name=name,
    )


def next_word(input_shape: Sequence[int], num_classes: int, vocabulary_size: int) -> tf.keras.Model:
    """Maps the (context,) tokens before a word through `embedding` and `dense` to its logits.

    The feed-forward model of Bengio et al. 2003. Token 0 pads, and token 1 is any unknown word.
    """
    shape = _checked_token_shape("next_word", "context", input_shape, vocabulary_size)
    return tf.keras.Sequential(
        [
            layers.Input(shape, dtype=tf.int32, name="x"),
            # Flatten ignores the mask, but `mask_zero` tells keyed training which rows are which.
            layers.Embedding(vocabulary_size, _WORD_UNITS, mask_zero=True, name="embedding"),
            layers.Flatten(name="flatten"),
            layers.Dense(_WORD_UNITS, "tanh", name="dense"),
            layers.Dense(_checked_classes("next_word", num_classes), name="logits"),
        ],
        name="next_word",
    )


def bag_of_words(
    input_shape: Sequence[int], num_classes: int, vocabulary_size: int
) -> tf.keras.Model:
    """A linear model of a text's (max_words,) tokens, in which `embedding` has each word's logits.

    Token 0 pads, and the others must run from the commonest word down. Token t has the weight
    t / (t + vocabulary_size / 32), which discounts common words as an inverse document frequency
    does, but needs no second table. A text's weights are then scaled to a length of 1.
    """
    shape = _checked_token_shape("bag_of_words", "max_words", input_shape, vocabulary_size)
    classes = _checked_classes("bag_of_words", num_classes)
    tokens = layers.Input(shape, dtype=tf.int32, name="x")
    ranks = layers.Rescaling(32 / vocabulary_size, name="rank")(tokens)
    weights = layers.UnitNormalization(name="weights")(
        layers.Activation("softsign", name="rarity")(ranks)
    )
    rows = layers.Embedding(vocabulary_size, classes, "zeros", mask_zero=True, name="embedding")
    sums = layers.Dot(1, name="sum")([weights, rows(tokens)])
    # Keras has no layer that only adds a bias, so this one reads the weights' length, which is 1.
    bias = layers.Dense(classes, use_bias=False, kernel_initializer="zeros", name="bias")
    logits = layers.Add(name="logits")([sums, bias(layers.Dot(1, name="one")([weights, weights]))])
    return tf.keras.Model(tokens, logits, name="bag_of_words")


def _checked_token_shape(
    model: str, axis: str, input_shape: Sequence[int], vocabulary_size: int
) -> tuple[int, ...]:
    shape = _checked_shape(model, "input_shape", input_shape)
    if len(shape) != 1:
        raise ValueError(f"{model} needs input_shape ({axis},), and got {shape}.")
    if not _is_size(vocabulary_size) or vocabulary_size < 2:
        raise ValueError(
            f"{model} needs an integer vocabulary_size above 1, and got {vocabulary_size!r}."
        )
    return shape


def _is_size(value: object) -> bool:
    return is_integer(value) and value > 0


def _checked_shape(model: str, argument: str, shape: Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(shape) if hasattr(shape, "__iter__") else ()
    if not sizes or not all(map(_is_size, sizes)):
        raise ValueError(
            f"{model} needs {argument} as a tuple of positive sizes without the batch axis, "
            f"and got {shape!r}."
        )
    return tuple(map(int, sizes))


def _checked_image_shape(model: str, shape: Sequence[int], smallest: int) -> tuple[int, ...]:
    sizes = _checked_shape(model, "input_shape", shape)
    if len(sizes) != 3 or min(sizes[:2]) < smallest:
        raise ValueError(
            f"{model} needs images of shape (height, width, channels), at least "
            f"{smallest}x{smallest}, and got {sizes}. Use 2nn or mlp for other data."
        )
    return sizes


def _checked_classes(model: str, num_classes: int) -> int:
    if not _is_size(num_classes):
        raise ValueError(f"{model} needs a positive integer num_classes, and got {num_classes!r}.")
    return int(num_classes)
