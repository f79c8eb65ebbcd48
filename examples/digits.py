"""The task on which the examples train when they are run as scripts."""

import tensorflow as tf
import tensorflow_federated as tff

import tff_fl


def train(builder, name, **options):
    """Ten rounds on the built-in digits, into runs/<name>."""
    data = tff_fl.data.load("digits")

    def model_fn():
        return tff_fl.from_keras_model(
            tff_fl.models.mlp(data.input_shape, data.num_classes),
            loss=tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            input_spec=data.train.element_spec,
            metrics=[tf.keras.metrics.SparseCategoricalAccuracy(name="accuracy")],
        )

    process = builder(model_fn, client_optimizer=tff.learning.optimizers.build_sgdm(0.1), **options)
    with tff_fl.runtime.local():
        result = tff_fl.training.run(process, data, output_dir=f"runs/{name}", total_rounds=10)
    print(f"Test accuracy: {result.metrics[-1]['test_accuracy']:.1%}")
