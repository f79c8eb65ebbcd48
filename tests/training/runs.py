"""A small classification problem, a process in NumPy, and ways to look into a run's folder."""

import csv
import functools

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

import tff_fl
from tests.algorithms import problems as p

SIZES = {"007": 30, "7": 12, "NA": 21, "=1+1": 9, "plain": 40}


@functools.cache
def small_data(shift=0.0, **options):
    x, y = p.examples(0, sum(SIZES.values()))
    names = np.repeat(list(SIZES), list(SIZES.values()))
    return tff_fl.data.from_arrays(3 * x + 10 + shift, y, names, **options)


def with_dropout():
    return p.classifier(p.chain(p.layers.Dense(8, "relu", name="first"), p.layers.Dropout(0.3)))


def fed_avg(model_fn=p.mlp_fn, rate=0.1):
    return tff_fl.build_fed_avg(model_fn, client_optimizer=p.sgd(rate))


def linear_fn():
    return p.classifier(p.chain())


class NumpyProcess:
    """FedSGD on `linear_fn`, for the tests of the loop, which then need trace no round.

    In round `blow_up`, the cohort's last client sends a thousand times its update, reversed.
    """

    def __init__(self, blow_up=None):
        self._blow_up = blow_up

    def initialize(self):
        shapes = {"kernel": (p.FEATURES, p.CLASSES), "bias": (p.CLASSES,), "rounds": (0,)}
        return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}

    def get_model_weights(self, state):
        return tff.learning.models.ModelWeights([state["kernel"], state["bias"]], [])

    def next(self, state, clients):
        number, weights = len(state["rounds"]) + 1, np.vstack([state["kernel"], state["bias"]])
        updates, losses = [], []
        for client in clients:
            x, y = map(np.concatenate, zip(*client.data.as_numpy_iterator(), strict=True))
            x = np.c_[x, np.ones(len(x))]
            logs = tf.nn.log_softmax(x @ weights).numpy()
            losses += list(-logs[np.arange(len(y)), y])
            updates.append(x.T @ (np.eye(p.CLASSES)[y] - np.exp(logs)) / len(y))
        if number == self._blow_up:
            updates[-1] *= -1000
        norms = np.linalg.norm(updates, axis=(1, 2))
        weights = np.float32(weights + np.mean(updates, 0))
        rounds = np.arange(number, dtype=np.float32)  # It grows, as tree aggregation's state does.
        return {"kernel": weights[:-1], "bias": weights[-1], "rounds": rounds}, {
            "train": {"loss": np.mean(losses), "num_examples": np.int64(len(losses))},
            "largest_update_norm": norms.max(),
            "largest_update_client": np.int32(clients[norms.argmax()].id),
        }


def run_numpy(folder, rounds, process=None, data=None, **options):
    options = {"model_fn": linear_fn} | options
    return run(process or NumpyProcess(), data or small_data(), folder, rounds, **options)


def in_round(number, action):
    return {"extra_metrics": lambda row: (row["round"] == number and action() and {}) or {}}


def run(process, data, folder, rounds, **options):
    options = {"rounds_per_eval": 2, "rounds_per_checkpoint": 2, "progress": False} | options
    return tff_fl.training.run(process, data, output_dir=folder, total_rounds=rounds, **options)


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def outcome(folder):
    """All that must be equal between two runs."""
    rows = [{**row, "seconds": None} for row in table(folder / "metrics.csv")]
    weights = tf.keras.models.load_model(folder / "model.keras").get_weights()
    return rows, [weight.tobytes() for weight in weights]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def pooled(population):
    return [
        np.concatenate(part) for part in zip(*map(population.arrays, population.ids), strict=True)
    ]
