"""Scaling of colour channels, and a test set of fewer clients."""

import numpy as np
import pytest

from tff_fl.data import convert, load

PIXELS = (np.random.default_rng(0).random((60, 6, 5, 3)) * [255, 90, 20]).astype(np.uint8)
ROWS = np.arange(60)


@pytest.fixture
def photos(tmp_path):
    np.savez(tmp_path / "a.npz", pixels=PIXELS, label=ROWS % 2, client=ROWS % 6, is_test=ROWS >= 48)
    return tmp_path / "a.npz"


@pytest.mark.parametrize("is_mapped", [False, True])
def test_channels_are_standardised_by_the_training_clients_alone(photos, is_mapped):
    if is_mapped:
        convert(photos, photos := photos.with_name("mapped"))
    data = load(photos, scale_channels=True, validation_fraction=0.3)
    trained = PIXELS[np.isin(ROWS % 6, data.train.ids) & (ROWS < 48)] / 255
    mean, std = trained.mean((0, 1, 2)), trained.std((0, 1, 2))
    np.testing.assert_allclose(data.scaling, [mean, std], rtol=1e-6)
    np.testing.assert_allclose(
        data.test.arrays(1)[0], (PIXELS[[49, 55]] / 255 - mean) / std, atol=1e-5
    )
    assert load(photos, **data.settings).fingerprint() == data.fingerprint()
    assert load(photos, validation_fraction=0.3).fingerprint() != data.fingerprint()


def test_rows_of_features_have_no_channels(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.eye(10), y=np.arange(10) % 2)
    with pytest.raises(ValueError, match="scale_channels does not apply"):
        load(tmp_path / "a.npz", scale_channels=True)


def test_only_the_drawn_clients_are_tested(photos):
    whole, fewer = load(photos), load(photos, test_clients=2)
    assert len(fewer.test) == 2 and fewer.train.num_examples == whole.train.num_examples
    for id in fewer.test.ids:
        np.testing.assert_array_equal(fewer.test.arrays(id)[0], whole.test.arrays(id)[0])
    assert len({tuple(load(photos, test_clients=2, seed=s).test.ids) for s in range(4)}) > 1
    with pytest.raises(ValueError, match=r"belong to 1\. .*test_by_client"):
        load(photos, partition="iid", test_clients=2)
