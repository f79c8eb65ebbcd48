"""Fills the gaps in rows of features, and standardises them."""

import dataclasses

import numpy as np

from tff_fl.data.blocks import block_slices
from tff_fl.data.checks import listed
from tff_fl.data.clients.pool import Pool
from tff_fl.data.clients.scaling import Scaling, measure_rows


@dataclasses.dataclass(frozen=True)
class FeatureForm:
    """Works in float64, where a large offset costs no precision."""

    filling: np.ndarray | None
    scaling: Scaling | None
    is_guess: bool = False

    def apply(self, x: np.ndarray) -> np.ndarray:
        x = x.astype(np.float64)
        if self.filling is not None:
            np.copyto(x, self.filling, where=np.isnan(x))
        if self.scaling is not None:
            x -= self.scaling.mean
            x /= self.scaling.std
        return x.astype(np.float32)

    def objection(self, x: np.ndarray) -> str | None:
        if self.is_guess and not (np.abs(x) <= np.finfo(np.float32).max).all():
            return (
                "a feature is NaN, infinite or beyond float32; correct it, or have NaN filled in "
                "by scale_features or by tff-fl-convert"
            )
        return None

    def content(self) -> list[np.ndarray]:
        return [] if self.filling is None else [self.filling]


def count_missing(pool: Pool) -> np.ndarray:
    """For each column. Refuses infinite features."""
    pool.check_finite(pool.x, "a feature", allow_nan=True)
    return np.sum([np.isnan(pool.x[block]).sum(axis=0) for block in block_slices(pool.x.shape)], 0)


def choose_form(pool: Pool, train_rows: np.ndarray, scale: bool) -> FeatureForm:
    """Reads the features only if their means are needed, or if they are in memory anyway."""
    if "missing" in pool.survey:
        missing = np.array(pool.survey["missing"])
    elif pool.mapped and not scale:
        return FeatureForm(None, None, is_guess=True)
    else:
        missing = count_missing(pool)
    if not (scale or missing.any()):
        return FeatureForm(None, None)
    names = pool.feature_names or tuple(map(str, range(pool.x.shape[1])))
    scaling = measure_rows(pool.x, train_rows, names)
    if missing.any():
        pool.notes.append(
            f"Missing values replaced by their column's training mean: {missing.sum()}, "
            f"in {listed(np.array(names)[missing > 0])}."
        )
    return FeatureForm(scaling.mean if missing.any() else None, scaling if scale else None)
