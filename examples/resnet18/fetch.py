"""Fetches a ResNet-18 that was trained on ImageNet, and saves it as a classifier for CIFAR-10.

pip install ".[hub]"
python examples/resnet18/fetch.py
"""

import in_keras
import in_numpy
import numpy as np

SIZE = 64  # It was trained at 224, which costs twelve times as much.


def converted(weights, size=SIZE):
    """The Keras model, once it has been held to the forward pass in NumPy."""
    base = in_keras.features(weights, size)
    images = np.random.default_rng(0).uniform(size=(4, size, size, 3)).astype(np.float32)
    found, expected = base(images).numpy(), in_numpy.features(weights, images)
    np.testing.assert_allclose(found, expected, atol=1e-4 * expected.max())
    print(f"Keras is within {np.abs(found - expected).max():.1g} of NumPy.")
    return in_keras.classifier(base, input_shape=(32, 32, 3), num_classes=10)


if __name__ == "__main__":
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    converted(weights).save("resnet18.keras")
    print("Saved resnet18.keras.")
