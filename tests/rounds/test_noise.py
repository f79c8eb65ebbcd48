"""Differential privacy's noise: Gaussian far into its tails, and beyond the reach of any seed."""

import gc
import math
import subprocess
import sys

import numpy as np
import pytest
import scipy.stats
import tensorflow as tf
import tensorflow_federated as tff
import tensorflow_privacy as tfp
from tensorflow.python.framework import config

import tff_fl
from tests.algorithms import problems as p
from tff_fl._internal import private_api
from tff_fl.rounds.noise import standard_normal

DIGITS = [byte for byte in range(256) if byte not in b"\r\n"]
FIELDS = {"clip_norm": 2.0, "noise_multiplier": 0.5, "clients_per_round": 100}
VECTOR = tff.TensorType(np.float32, [4000])
TFFS = tff.aggregators.DifferentiallyPrivateFactory


@pytest.mark.parametrize(
    ("runtime", "on_linux"), [("local", True), ("local", False), ("stock", True)]
)
def test_draws_are_gaussian_and_independent(runtime, on_linux, monkeypatch):
    count = 1_000_001
    if not on_linux:
        monkeypatch.setattr("tff_fl.rounds.noise._DEVICE", None)
    draw = tff.tensorflow.computation(lambda: standard_normal(count))
    assert ("PyFunc" in ops_in(draw)) != on_linux
    gc.collect()  # The graph that was traced.
    with getattr(tff_fl.runtime, runtime)():
        draws = draw()
    assert draws.dtype == np.float64 and len(np.unique(draws)) == count
    assert scipy.stats.kstest(draws, "norm").pvalue > 1e-7
    for limit in 3.0, 3.5, 4.0:  # A radius above 3.33 has a zero as its first digit.
        beyond = int(np.sum(abs(draws) > limit))
        assert scipy.stats.binomtest(beyond, count, 2 * scipy.stats.norm.sf(limit)).pvalue > 1e-7
    for power in 1, 2:
        cosines, sines = draws[:-1:2] ** power, draws[1::2] ** power
        assert abs(np.corrcoef([cosines[1:], sines[1:], cosines[:-1]]) - np.eye(3)).max() < 0.008


@pytest.mark.parametrize(("zeros", "reach"), [(0, 0), (3, 5.7), (20, 14), (400, 66)])
def test_the_tails_follow_the_bytes_as_far_as_they_go(tmp_path, monkeypatch, zeros, reach):
    turn, rest = [0, 9, 10, 11, 12, 253, 7], [200, 13, 12, 11, 10, 9, 253]
    stream = bytes(DIGITS[digit] for digit in [*turn, *rest, *[0] * zeros, 11])
    (tmp_path / "bytes").write_bytes(b"\r\n".join([stream[:5], b"\r" + stream[5:]]))
    turn, rest = (sum(d * 254**at for at, d in enumerate(each)) for each in (turn, rest))
    radius = math.sqrt(2 * (math.log(254 ** (zeros + 8)) - math.log(11 * 254**7 + rest)))
    angle = 2 * math.pi * turn / 254**7
    assert radius > reach
    monkeypatch.setattr("tff_fl.rounds.noise._DEVICE", str(tmp_path / "bytes"))
    np.testing.assert_allclose(
        standard_normal(2), [radius * math.cos(angle), radius * math.sin(angle)], rtol=1e-13
    )


def ops_in(computation):
    return private_api.content_of(computation)[1]


@pytest.mark.parametrize("quantile", [None, 0.5])
def test_only_the_sampler_differs_from_tffs_factory(quantile):
    before = tfp.GaussianSumQuery.get_noised_result
    ours = tff_fl.Privacy(**FIELDS, clip_quantile=quantile).aggregator().create(VECTOR)
    assert tfp.GaussianSumQuery.get_noised_result is before
    tffs = (TFFS.gaussian_adaptive if quantile else TFFS.gaussian_fixed)(0.5, 100, 2.0)
    tffs = tffs.create(VECTOR)
    assert str(ours.next.type_signature) == str(tffs.next.type_signature)  # The stored names.
    draws = ops_in(tffs.next).count("RandomStandardNormal")
    assert ops_in(ours.next).count("TextLineDataset") == draws == (2 if quantile else 1)
    assert "RandomStandardNormal" not in ops_in(ours.next)


@pytest.mark.parametrize("runtime", ["local", "stock"])
def test_the_sum_and_the_count_get_new_noise_of_the_size_in_the_state(runtime):
    """So a checkpoint goes on with its own noise, whichever multiplier the process was given."""
    stored, process = (
        tff_fl.Privacy(**FIELDS | more, clip_quantile=0.5).aggregator().create(VECTOR)
        for more in ({}, {"noise_multiplier": 0.1})
    )
    with getattr(tff_fl.runtime, runtime)():
        state = stored.initialize()
        outputs = [process.next(state, [np.zeros(4000, np.float32)]) for _ in range(60)]
    noise = np.array([output.result for output in outputs])
    assert noise.std() == pytest.approx((0.5**-2 - 10**-2) ** -0.5 * 2 / 100, rel=0.01)
    assert len(np.unique(noise, axis=0)) == 60
    clips = np.array([output.measurements["dp_query_metrics"]["clip"] for output in outputs])
    assert np.std(np.log(clips) / 0.2 * 100) == pytest.approx(100 / 20, rel=0.5)


def test_privacy_builds_and_draws_new_noise_under_op_determinism(local):
    tf.config.experimental.enable_op_determinism()
    try:
        process = tff_fl.Privacy(**FIELDS, clip_quantile=0.5).aggregator().create(VECTOR)
        state, nothing = process.initialize(), [np.zeros(4000, np.float32)]
        first, second = (process.next(state, nothing).result for _ in range(2))
    finally:
        config.disable_op_determinism()
    assert np.std(first - second) == pytest.approx(2**0.5 * 0.5 * 2 / 100, rel=0.1)


SEEDED = """
import os
import tensorflow as tf
from tff_fl.rounds.noise import standard_normal

tf.config.experimental.enable_op_determinism()
child = os.fork() == 0  # Before TensorFlow starts threads, which a fork would lose.
draw = tf.function(lambda: standard_normal(1), autograph=False)
for _ in range(2):
    tf.keras.utils.set_random_seed(1)
    os.write(1, f"{float(draw()[0])!r}\\n".encode())
os._exit(0) if child else os.wait()
"""


@pytest.mark.slow
def test_no_seed_fork_or_determinism_repeats_a_draw():
    draws = subprocess.check_output([sys.executable, "-c", SEEDED]).split()
    assert len(set(map(float, draws))) == 4


@pytest.mark.slow
def test_tffs_private_factory_gets_the_noise_and_keeps_its_divisor_but_is_not_private(local):
    clipping = TFFS.gaussian_fixed(1e-9, 4, 100.0)
    hidden = tff.aggregators.zeroing_factory(1e3, clipping)
    options = {"client_optimizer": p.sgd(0.1), "client_weighting": "uniform"}
    with pytest.warns(UserWarning, match="only privacy="):
        process = tff_fl.build_fed_avg(p.mlp_fn, aggregator=hidden, **options)
    assert process.info.privacy is None and "TextLineDataset" in ops_in(process.next)
    start = p.weights_of(process.initialize())
    state, _ = p.train(process, p.cohort({0: 8}) + p.bad_clients())
    delta = p.numpy_delta(start, *p.examples(0, 8), 0.1)
    p.assert_close(p.weights_of(state), [w + d / 4 for w, d in zip(start, delta, strict=True)])
