"""Models and a selection, as a user would write them."""

import tensorflow as tf

layers = tf.keras.layers


def _network(input_shape, outputs, activation=None):
    hidden = [layers.Flatten(), layers.Dense(6, "relu"), layers.Dropout(0.2)]
    return tf.keras.Sequential(
        [layers.Input(input_shape), *hidden, layers.Dense(outputs, activation)]
    )


def logits(input_shape, num_classes):
    return _network(input_shape, num_classes)


def softmax(shape, classes):
    return _network(shape, classes, "softmax")


def sigmoid(input_shape, num_classes):
    return _network(input_shape, num_classes, "sigmoid")


def one_output(input_shape):
    return _network(input_shape, 1)


def for_mnist():
    return _network((28, 28, 1), 10)


def last_units(context):
    return {g: tf.range(context.widths[g] - n, context.widths[g]) for g, n in context.kept.items()}


def hidden_sigmoid(input_shape):
    return tf.keras.Sequential([one_output(input_shape), layers.Lambda(lambda x: tf.sigmoid(x))])


def compiled(input_shape, num_classes):
    model = logits(input_shape, num_classes)
    model.compile("adam", "mse")
    return model


def forecaster(input_shape, output_shape):
    return _network(input_shape, *output_shape)


def softmax_over_items(input_shape, num_classes):
    layers = tf.keras.layers
    pooled = [layers.Embedding(num_classes, 2), layers.GlobalAveragePooling1D()]
    return tf.keras.Sequential(
        [layers.Input(input_shape), *pooled, layers.Dense(num_classes, "softmax")]
    )


def two_stages(input_shape, num_classes):
    names = "stage_2_block_3_relu_2", "stage_3_block_2_relu_2", "last"
    hidden = [layers.Conv2D(8, 3, padding="same", activation="relu", name=name) for name in names]
    ending = [layers.GlobalAveragePooling2D(), layers.Dense(num_classes)]
    return tf.keras.Sequential([layers.Input(input_shape), *hidden, *ending])
