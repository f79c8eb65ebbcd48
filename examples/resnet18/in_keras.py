"""ResNet-18 (He et al. 2016) in Keras, with the weights of a PyTorch state dict."""

import numpy as np
import tensorflow as tf

layers = tf.keras.layers
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])  # ImageNet's.


def features(weights, size):
    """From images of `size` x `size`, with values from 0 to 1, to 512 numbers for each."""

    def convolved(x, convolution, norm, stride=1):
        kernel = weights[f"{convolution}.weight"].transpose(2, 3, 1, 0)
        window, _, _, filters = kernel.shape
        # With a stride, Keras's "same" would pad one side only, and PyTorch pads both.
        if stride > 1 and window > 1:
            x = layers.ZeroPadding2D(window // 2)(x)
        padding = "valid" if stride > 1 else "same"
        names = [name.replace(".", "_") for name in (convolution, norm)]
        first = layers.Conv2D(filters, window, stride, padding, use_bias=False, name=names[0])
        second = layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=names[1])
        x = second(first(x))
        first.set_weights([kernel])
        parts = "weight", "bias", "running_mean", "running_var"
        second.set_weights([weights[f"{norm}.{part}"] for part in parts])
        return x

    images = layers.Input((size, size, 3))
    x = layers.Rescaling((1 / STD).tolist(), (-MEAN / STD).tolist())(images)
    x = layers.ReLU()(convolved(x, "conv1", "bn1", 2))
    x = layers.MaxPool2D(3, 2)(layers.ZeroPadding2D(1)(x))  # No value is below that padding.
    for block in (f"layer{stage}.{number}" for stage in (1, 2, 3, 4) for number in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = layers.ReLU()(convolved(x, f"{block}.conv1", f"{block}.bn1", stride))
        y = convolved(y, f"{block}.conv2", f"{block}.bn2")
        if stride > 1:
            x = convolved(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = layers.ReLU()(layers.Add()([x, y]))
    return tf.keras.Model(images, layers.GlobalAveragePooling2D()(x), name="base")


def classifier(base, input_shape, num_classes):
    """Resizes its images for `base`, and has a new output layer."""
    images = layers.Input(input_shape)
    resized = layers.Resizing(*base.input_shape[1:3])(images)
    head = layers.Dense(num_classes, kernel_initializer="zeros", name="logits")
    return tf.keras.Model(images, head(base(resized)), name="resnet18")
