import numpy as np
import pytest
import tensorflow as tf

from tests.slicing.proof import L, assert_exact_cut
from tff_fl.slicing import plan_submodel


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "groups"),
    [
        ("ResNet50", 1 + 4 + 2 * 16),  # The stem, a residual stream a stage, two more a block.
        ("MobileNetV2", 1 + 7 + 16 + 1),  # The stem, the stages, the expansions, the last.
        ("DenseNet121", 120),  # Every convolution.
    ],
)
def test_keras_applications(name, groups):
    model = getattr(tf.keras.applications, name)(
        weights=None, input_shape=(32, 32, 3), classes=5, classifier_activation=None
    )
    assert len(assert_exact_cut(model, keep=0.7, rescaled=False).kept) == groups


@pytest.mark.slow
def test_half_of_convnext_has_the_parameters_of_a_convnext_of_half_the_width():
    model = tf.keras.applications.ConvNeXtTiny(weights=None, input_shape=(32, 32, 3))

    def block(n):  # A 7 x 7 depthwise convolution, a norm, two Dense layers and a scale.
        return 50 * n + 2 * n + (n + 1) * 4 * n + (4 * n + 1) * n + n

    def parameters(n):
        stages = sum(depth * block(n * 2**stage) for stage, depth in enumerate((3, 3, 9, 3)))
        between = sum(2 * m + (4 * m + 1) * 2 * m for m in (n, 2 * n, 4 * n))
        return 51 * n + stages + between + 16 * n + (8 * n + 1) * 1000

    assert model.count_params() == parameters(96)
    assert plan_submodel(model, 0.5).submodel().count_params() == parameters(48)


def random_model(seed):
    """Sequences of length 4, through layers that take any earlier tensors."""
    rng = np.random.default_rng(seed)

    def pick(options):
        return options[rng.integers(len(options))]

    def width():
        return pick([4, 8, 12])

    def like(x):
        same = [y for y in tensors if y.shape[-1] == x.shape[-1] and y is not x]
        return pick(same) if same else L.Dense(x.shape[-1])(pick(tensors))

    def shared(x):
        layer = L.Dense(width(), activation="tanh")
        return L.Concatenate()([layer(x), layer(like(x))])

    def groups(x):
        return pick([n for n in (2, 4) if x.shape[-1] % n == 0])

    moves = [
        lambda x: L.Dense(width(), activation="tanh")(x),
        lambda x: L.Conv1D(width(), 2, padding="same", activation="sigmoid")(x),
        lambda x: L.Conv1D(width(), 1, groups=groups(x))(x),
        lambda x: L.DepthwiseConv1D(2, padding="same", depth_multiplier=pick([1, 2]))(x),
        lambda x: L.BatchNormalization()(x),
        lambda x: pick([L.Add, L.Multiply, L.Maximum])()([x, like(x)]),
        lambda x: tf.tanh(x) - like(x),
        lambda x: L.Concatenate()([x, pick(tensors)]),
        lambda x: L.Reshape((4, -1))(L.Flatten()(x)),
        lambda x: L.Reshape((4, -1))(L.Dense(2)(L.Reshape((4, 2, x.shape[-1] // 2))(x))),
        lambda x: L.Permute((2, 1))(L.Dense(4)(L.Permute((2, 1))(x))),
        lambda x: L.Lambda(lambda y: y[..., ::-1])(x),
        lambda x: tf.keras.Sequential([L.PReLU(), L.Dense(width())])(x),
        shared,
    ]
    inputs = L.Input((4, 2))
    tensors = [L.Dense(width())(inputs)]
    for _ in range(9):
        tensors.append(pick(moves)(pick(tensors[-3:])))
    ends = [L.Dense(2)(L.Dense(4)(L.Flatten()(x))) for x in (tensors[-1], pick(tensors))]
    return tf.keras.Model(inputs, ends)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_random_graphs(seed):
    assert_exact_cut(random_model(seed), keep=[0.3, 0.5, 0.8][seed % 3])
