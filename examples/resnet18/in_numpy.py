"""The same network as PyTorch defines it: channels first, by name, and in float64."""

import numpy as np


def windows(x, size, stride, fill):
    margin = (size // 2, size // 2)
    padded = np.pad(x, [(0, 0), (0, 0), margin, margin], constant_values=fill)
    all_places = np.lib.stride_tricks.sliding_window_view(padded, (size, size), axis=(2, 3))
    return all_places[:, :, ::stride, ::stride]


def features(weights, images):
    def conv(x, name, stride=1):
        kernel = weights[f"{name}.weight"]
        patches = windows(x, kernel.shape[-1], stride, 0)
        return np.einsum("nchwij,ocij->nohw", patches, kernel, optimize=True)

    def norm(x, name):
        def part(suffix):
            return weights[f"{name}.{suffix}"][:, None, None]

        standard = (x - part("running_mean")) / np.sqrt(part("running_var") + 1e-5)
        return standard * part("weight") + part("bias")

    x = (np.float64(images) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    x = np.maximum(norm(conv(x.transpose(0, 3, 1, 2), "conv1", 2), "bn1"), 0)
    x = windows(x, 3, 2, -np.inf).max((-2, -1))
    for stage in range(1, 5):
        for number in range(2):
            at, halves = f"layer{stage}.{number}", stage > 1 and number == 0
            y = np.maximum(norm(conv(x, f"{at}.conv1", 2 if halves else 1), f"{at}.bn1"), 0)
            y = norm(conv(y, f"{at}.conv2"), f"{at}.bn2")
            if halves:
                x = norm(conv(x, f"{at}.downsample.0", 2), f"{at}.downsample.1")
            x = np.maximum(x + y, 0)
    return x.mean((2, 3))
