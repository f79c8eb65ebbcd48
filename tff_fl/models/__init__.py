"""Keras model factories, adapters and exits for a model, and the way from and to Keras 3.

Classifiers give logits, and every hidden layer has a stable name.
"""

from tff_fl.models.adapters import add_adapters, merge_adapters
from tff_fl.models.as_published import (
    cnn_centred,
    cnn_centred_keras,
    cnn_wide_torch,
    two_nn_centred,
)
from tff_fl.models.conversion import as_tf_keras, assign_weights
from tff_fl.models.exits import add_exits, separable_head, shorten
from tff_fl.models.factories import (
    bag_of_words,
    cnn,
    cnn_batch_norm,
    cnn_dropout,
    cnn_wide,
    gru,
    lstm,
    mlp,
    next_word,
    resnet18,
    resnet20_strided,
    resnet34,
    two_nn,
)
from tff_fl.models.recommendation import recommender

__all__ = [
    "add_adapters",
    "add_exits",
    "as_tf_keras",
    "assign_weights",
    "bag_of_words",
    "cnn",
    "cnn_batch_norm",
    "cnn_centred",
    "cnn_centred_keras",
    "cnn_dropout",
    "cnn_wide",
    "cnn_wide_torch",
    "gru",
    "lstm",
    "merge_adapters",
    "mlp",
    "next_word",
    "recommender",
    "resnet18",
    "resnet20_strided",
    "resnet34",
    "separable_head",
    "shorten",
    "two_nn",
    "two_nn_centred",
]
