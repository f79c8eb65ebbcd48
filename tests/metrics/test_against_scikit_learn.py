import numpy as np
import pytest
import scipy.special
import sklearn.metrics
import tensorflow as tf

from tff_fl import metrics
from tff_fl.client.measures import entries, result_of

keras = tf.keras.metrics
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning")


def measured(metric, labels, outputs, weights=None):
    """In two batches, by a copy such as each client gets."""
    metric = type(metric).from_config(metric.get_config())
    for rows in np.array_split(np.arange(len(labels)), 2):
        given = None if weights is None else np.float32(weights[rows])
        metric.update_state(labels[rows], np.float32(outputs[rows]), given)
    return np.asarray(result_of(metric))


def problem(kind, size=300):
    """Labels, logits, and the probabilities and decisions that scikit-learn takes."""
    random = np.random.default_rng(0)
    if kind in ("one output", "labels"):
        labels = (random.uniform(size=(size, 1 if kind == "one output" else 3)) < 0.2) * 1
        logits = np.float32(labels + random.normal(size=labels.shape) - 1)
        chances = scipy.special.expit(np.float64(logits)).squeeze()
        return labels.squeeze(), logits, chances, chances > 0.5
    classes = 2 if kind == "two classes" else 5
    labels = np.minimum(random.geometric(0.5, size), classes) - 1
    logits = np.float32(np.eye(classes)[labels] + random.normal(size=(size, classes)))
    chances = scipy.special.softmax(np.float64(logits), 1)
    return labels, logits, chances, chances.argmax(1)


DEFAULTS = {"one output": "binary", "two classes": "binary", "classes": "macro", "labels": "micro"}
REFERENCES = {
    metrics.Precision: sklearn.metrics.precision_score,
    metrics.Recall: sklearn.metrics.recall_score,
    metrics.F1Score: sklearn.metrics.f1_score,
}


@pytest.mark.parametrize("kind", DEFAULTS)
@pytest.mark.parametrize("average", [None, "micro", "macro", "weighted"])
def test_each_average_on_each_kind_of_output(kind, average):
    labels, logits, chances, decisions = problem(kind)
    weights = np.arange(len(labels)) % 3
    from_logits = average in (None, "macro")
    outputs = logits if from_logits else chances.reshape(logits.shape)
    options = {"average": average or DEFAULTS[kind], "sample_weight": weights}
    for make, reference in REFERENCES.items():
        ours = measured(make(average=average, from_logits=from_logits), labels, outputs, weights)
        assert ours == pytest.approx(reference(labels, decisions, **options), abs=1e-6)

    chances = np.c_[1 - chances, chances] if kind == "one output" else chances
    truth = labels if kind == "labels" else np.eye(chances.shape[1])[labels]
    if options["average"] == "binary":
        truth, chances, options["average"] = labels, chances[:, 1], None
    ours = measured(metrics.AUC(average=average, from_logits=from_logits), labels, outputs, weights)
    assert ours == pytest.approx(sklearn.metrics.roc_auc_score(truth, chances, **options), abs=1e-4)


@pytest.mark.parametrize("kind", ["one output", "two classes", "classes"])
def test_one_class_by_its_name_at_a_threshold(kind):
    labels, logits, chances, _ = problem(kind)
    own = 1 - chances if kind == "one output" else chances[:, 0]
    named = {"class_name": "ill", "class_names": ["ill", "well"], "from_logits": True}
    found = measured(metrics.Recall(threshold=0.7, **named), labels, logits)
    assert found == pytest.approx(sklearn.metrics.recall_score(labels == 0, own > 0.7))
    found = measured(metrics.AUC(**named), labels, logits)
    assert found == pytest.approx(sklearn.metrics.roc_auc_score(labels == 0, own), abs=1e-4)


SHAPES = {
    "spread": lambda z: z,
    "saturated": lambda z: 300 + 40 * z,
    "clustered at zero": lambda z: 1e-5 * z,
    "clustered at the base rate": lambda z: -3 + 1e-5 * np.exp(z),
    "clustered, with outliers": lambda z: np.where(np.arange(len(z)) % 20, -3 + 1e-4 * z, 3 * z),
    "in several clusters": lambda z: np.arange(len(z)) % 5 + 1e-4 * z,
    "tied": np.round,
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("size", [20, 3000, 20_000])
def test_the_auc_needs_no_scores_that_are_spread_evenly(shape, size):
    labels = np.arange(size) % 3 == 0
    logits = np.float32(SHAPES[shape](labels + np.random.default_rng(1).normal(size=size)))
    ours = measured(metrics.AUC(from_logits=True), labels * 1, logits[:, None])
    assert ours == pytest.approx(sklearn.metrics.roc_auc_score(labels, logits), abs=1e-4)


def test_tight_clusters_at_any_places_keep_the_auc_within_its_bound():
    """Clusters may share a block, and then miss 1e-4. docs/outputs.md states both limits."""
    labels, random = np.arange(3000) % 3 == 0, np.random.default_rng(2)
    for _ in range(12):
        clusters = random.choice([2, 5, 10, 20])
        places = random.uniform(-4, 4, clusters)[random.integers(clusters, size=3000)]
        width = random.choice([1e-5, 1e-4, 1e-3])
        logits = np.float32(places + width * (labels + random.normal(size=3000)))
        bins = np.floor(np.arcsinh(np.float64(logits)) * 512)
        share_in_one_bin = (bins[labels][:, None] == bins[~labels]).mean()
        ours = measured(metrics.AUC(from_logits=True), labels * 1, logits[:, None])
        error = abs(ours - sklearn.metrics.roc_auc_score(labels, logits))
        assert error <= share_in_one_bin and error < 0.01


def test_the_auc_orders_examples_whose_softmax_is_one():
    logits = np.float32([[0, 900], [0, 800], [0, 850], [0, 700]])
    assert measured(metrics.AUC(from_logits=True), np.array([1, 1, 0, 0]), logits) == 0.75


NEGATIVE, LOW = np.zeros((4, 1), np.float32), np.full((4, 1), 0.1)


@pytest.mark.parametrize(
    "metric",
    [
        *(getattr(metrics, name)() for name in metrics.__all__),
        *(keras.AUC(), keras.AUC(curve="PR"), keras.Precision(), keras.Recall([0.2, 0.4])),
        *(keras.SensitivityAtSpecificity(0.5), keras.F1Score("micro", 0.5)),
    ],
    ids=lambda metric: f"{type(metric).__module__}.{type(metric).__name__}",
)
def test_without_a_positive_example_or_prediction_there_is_no_figure(metric):
    assert np.isnan(measured(metric, NEGATIVE, LOW)).all()
    assert np.isfinite(measured(metric, np.float32([[0], [1], [1], [0]]), 1 - LOW)).all()


def test_a_label_that_never_occurs_counts_in_a_mean_f1_but_not_in_a_mean_auc():
    labels, _, chances, decisions = problem("labels")
    labels[:, 2], chances[:, 2], decisions[:, 2] = 0, 0.1, False
    labels = np.float32(labels)
    auc = sklearn.metrics.roc_auc_score(labels[:, :2], chances[:, :2])
    assert measured(metrics.AUC(multi_label=True), labels, chances) == pytest.approx(auc, abs=1e-4)
    assert measured(keras.AUC(multi_label=True), labels, chances) == pytest.approx(auc, abs=2e-3)
    f1 = sklearn.metrics.f1_score(labels, decisions, average="macro")
    for metric in metrics.F1Score(average="macro"), keras.F1Score("macro", 0.5):
        assert measured(metric, labels, chances) == pytest.approx(f1)


@pytest.mark.parametrize("average", ["macro", "weighted"])
def test_a_class_without_a_figure_counts_in_a_mean_as_in_scikit_learn(average):
    # Classes 2 to 9 are never predicted, 10 is only predicted, and 11 is in neither.
    labels = np.arange(100) % 10
    decisions = np.r_[np.minimum(labels[:-1], 1), 10]
    rows, outputs = np.eye(12, dtype=np.float32)[[labels, decisions]]
    for make, reference in REFERENCES.items():
        for truth, theirs in (labels, decisions), (rows, outputs):
            ours = measured(make(average=average), truth, outputs)
            assert ours == pytest.approx(reference(truth, theirs, average=average))
        assert np.isnan(measured(make(average=average), 0 * rows, 0 * outputs))
    ours = measured(keras.F1Score(average), rows, outputs)
    assert ours == pytest.approx(sklearn.metrics.f1_score(labels, decisions, average=average))
    assert np.isnan(measured(metrics.Precision(class_id=2), labels, outputs))


def test_a_diverged_model_has_no_figure_and_logits_are_not_taken_for_probabilities():
    labels = np.array([0, 1, 1, 0])
    for name in metrics.__all__:
        metric = getattr(metrics, name)()
        assert np.isnan(measured(metric, labels, np.array([[0.1], [0.9], [np.nan], [0.2]])))
        with pytest.raises(tf.errors.InvalidArgumentError, match="from_logits=True"):
            measured(metric, labels, LOW - 1)


def test_every_entry_of_a_result_has_a_name_or_a_warning():
    results = {"a": np.float32(1), "b": np.array([2, 3]), "c": {"x": np.array([[4]])}}
    with pytest.warns(UserWarning, match="The metric d has shape"):
        found = entries(results | {"d": np.zeros((40, 40))})
    assert found == {"a": 1, "b_0": 2, "b_1": 3, "c_x_0_0": 4}
