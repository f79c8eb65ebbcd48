"""Whether more or less of a metric is better."""

import warnings

from ..cli.options import Flag

MODE = Flag("mode", ("min", "max"), None, "Which is better, if the metric's name does not say.")
_WORDS = {
    "max": {"auc", "precision", "recall", "f1", "r2"},
    "min": {"loss", "error", "crossentropy", "mae", "mse", "rmse"},
}


def is_accuracy(metric: str) -> bool:
    return "accuracy" in metric


def mode_of(metric: str) -> str | None:
    modes = {mode for mode, words in _WORDS.items() if words.intersection(metric.split("_"))}
    modes |= {"max"} if is_accuracy(metric) else set()
    return modes.pop() if len(modes) == 1 else None


def higher_is_better(metric: str, mode: str | None = None) -> bool:
    if not (mode := mode or mode_of(metric)):
        warnings.warn(f"Less {metric} counts as better. If not, pass --mode=max.", stacklevel=1)
    return mode == "max"
