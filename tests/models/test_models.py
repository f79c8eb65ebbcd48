import numpy as np
import pytest
import tensorflow as tf

from tff_fl import models
from tff_fl.slicing import plan_submodel


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factory", "at_10", "at_62", "hidden"),
    [
        (models.two_nn, 199_210, 209_662, {"dense_1": 200, "dense_2": 200}),
        (models.cnn, 1_663_370, 1_690_046, {"conv_1": 32, "conv_2": 64, "dense": 512}),
        (models.cnn_dropout, 1_199_882, 1_206_590, {"conv_1": 32, "conv_2": 64, "dense": 128}),
        (models.cnn_wide, 12_942_090, 13_048_638, {"conv_1": 64, "conv_2": 128, "dense": 2048}),
        (models.cnn_batch_norm, 104_874, 164_830, {"conv_1": 32, "conv_2": 64, "conv_3": 128}),
    ],
)
def test_published_sizes_and_stable_names(factory, at_10, at_62, hidden):
    assert factory((28, 28, 1), 10).count_params() == at_10
    model = factory((28, 28, 1), 62)
    assert model.count_params() == at_62
    assert plan_submodel(model, 0.5).widths == hidden


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factory", "shape", "classes", "parameters"),
    [
        # The trainable parameters of the usual CIFAR-10 and ImageNet networks.
        (models.resnet18, (32, 32, 3), 10, 11_173_962),
        # He et al.'s 269,722, and two shortcuts of 1 x 1 with their BatchNorm.
        (models.resnet20_strided, (32, 32, 3), 10, 269_722 + 16 * 32 + 32 * 64 + 2 * (32 + 64)),
        (models.resnet34, (224, 224, 3), 1000, 21_797_672),
    ],
)
def test_resnet_sizes(factory, shape, classes, parameters):
    weights = factory(shape, classes).trainable_weights
    assert sum(weight.shape.num_elements() for weight in weights) == parameters


@pytest.mark.slow
def test_the_strided_resnet_halves_its_maps_and_a_separable_head_ends_at_the_same_size():
    model = models.resnet20_strided((32, 32, 3), 10)
    ends = [model.get_layer(f"stage_{n}_block_3_relu_2").output_shape[1:] for n in (1, 2, 3)]
    assert ends == [(16, 16, 16), (8, 8, 32), (4, 4, 64)]
    head = models.separable_head(ends[0], 10)
    assert head.layers[-2].input_shape[1:] == ends[-1]
    # DepthFL's block: two depthwise and two pointwise kernels, each pair with a BatchNorm.
    blocks = sum(2 * 9 * n + n * n + n * 2 * n + 2 * (n + 2 * n) for n in (16, 32))
    assert sum(w.shape.num_elements() for w in head.trainable_weights) == blocks + 64 * 10 + 10


@pytest.mark.parametrize(
    ("factory", "shape", "output"),
    [
        (models.cnn, (32, 32, 3), 4),
        (models.cnn_dropout, (8, 8, 1), 4),
        (models.cnn_batch_norm, (8, 8, 3), 4),
        (models.cnn_wide, (4, 4, 1), 4),
        (models.two_nn, (8, 8, 1), 4),
        (models.mlp, (7,), 4),
        pytest.param(models.resnet18, (8, 8, 1), 4, marks=pytest.mark.slow),
        (models.gru, (5, 3), (2,)),
        (models.lstm, (5, 3), (5, 2)),
    ],
)
def test_fits_the_data_and_loads_in_plain_keras(factory, shape, output, tmp_path):
    model = factory(shape, output)
    x = np.random.default_rng(0).normal(size=(2, *shape)).astype("float32")
    assert model(x).shape == (2, *np.atleast_1d(output))
    assert model.layers[-1].activation is tf.keras.activations.linear
    model.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(tf.keras.models.load_model(tmp_path / "model.keras")(x), model(x))


def test_follows_floatx():
    tf.keras.backend.set_floatx("float64")
    try:
        built = [models.cnn((8, 8, 1), 2), models.mlp((3,), 2), models.gru((2, 1), (1,))]
    finally:
        tf.keras.backend.set_floatx("float32")
    assert {x.dtype for model in built for x in [model.input, *model.weights]} == {tf.float64}


@pytest.mark.parametrize(
    ("factory", "shape", "output", "message"),
    [
        (models.cnn, (7,), 2, "2nn or mlp"),
        (models.cnn, (3, 8, 1), 2, "at least 4x4"),
        (models.cnn_dropout, (5, 5, 1), 2, "at least 6x6"),
        (models.resnet18, (28, 28), 2, "height, width, channels"),
        (models.mlp, (None, 3), 2, "without the batch axis"),
        (models.two_nn, (3,), 0, "num_classes"),
        (models.gru, (5,), (1,), "window, features"),
        (models.lstm, (5, 3), (4, 1), r"\(5, targets\)"),
    ],
)
def test_a_shape_that_cannot_fit_is_refused(factory, shape, output, message):
    with pytest.raises(ValueError, match=message):
        factory(shape, output)
