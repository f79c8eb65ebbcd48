"""Finds the windows that a series allows, and cuts them when they are asked for."""

import dataclasses

import numpy as np
import pandas as pd

from tff_fl.data.series.readings import Readings

# Months of 28 to 31 days, and clocks that jitter, still make even steps.
_STEP_TOLERANCE = 0.25


@dataclasses.dataclass(frozen=True)
class Windows:
    """An example is named by the row at which its window starts."""

    features: np.ndarray  # float32 [rows, features], scaled, with short gaps filled.
    targets: np.ndarray  # The same for the targets. No label is ever read from a filled gap.
    times: np.ndarray
    window: int
    label_offsets: np.ndarray  # From a window's first row: a scalar, or [window] for a sequence.
    horizon: int
    fingerprinted_times: np.ndarray

    def take(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x = self.features.take(np.add.outer(rows, np.arange(self.window)), axis=0)
        return x, self.targets.take(self.label_rows(rows), axis=0)

    def label_rows(self, rows: np.ndarray) -> np.ndarray:
        return np.add.outer(rows, self.label_offsets)

    def persistence(self, rows: np.ndarray) -> np.ndarray:
        return self.targets.take(self.label_rows(rows) - self.horizon, axis=0)

    def content(self) -> tuple[np.ndarray, ...]:
        shape = np.array([self.window, self.horizon])
        return self.features, self.targets, self.fingerprinted_times, shape, self.label_offsets


def mark_last_fifth(owners: np.ndarray) -> np.ndarray:
    """Marks the test rows among rows that are sorted by client and time."""
    sizes = np.bincount(owners)
    first_test_row = np.cumsum(sizes) - np.rint(sizes / 5)
    return np.arange(len(owners)) >= first_test_row[owners]


def find_stretches(readings: Readings, is_test: np.ndarray, notes: list[str]) -> np.ndarray:
    """For each row, the first row of its stretch: one client, one side of the split, no hole."""
    is_same_client = np.diff(readings.owners) == 0
    gaps = np.diff(readings.times)
    is_hole = np.zeros(len(gaps), bool)
    if is_same_client.any():
        step = np.sort(gaps[is_same_client])[(is_same_client.sum() - 1) // 2]
        is_hole = is_same_client & (np.abs(gaps / step - 1) > _STEP_TOLERANCE)
        shown = pd.Timedelta(step) if gaps.dtype.kind == "m" else f"{step:g}"
        notes.append(f"One step is {shown}. Holes or uneven steps in time: {is_hole.sum()}.")
    is_first = np.concatenate([[True], ~is_same_client | is_hole | np.diff(is_test)])
    return np.maximum.accumulate(np.where(is_first, np.arange(len(is_first)), 0))


def carry_forward(values: np.ndarray, stretches: np.ndarray, limit: int) -> np.ndarray:
    """Fills a gap with the last value of its stretch, if that is at most `limit` rows back."""
    rows = np.arange(len(values))[:, None]
    last_seen = np.maximum.accumulate(np.where(np.isnan(values), -1, rows), axis=0)
    is_near = last_seen >= np.maximum(stretches[:, None], rows - limit)
    return np.where(is_near, np.take_along_axis(values, last_seen, axis=0), np.nan)


def is_complete(values: np.ndarray, starts: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Whether the rows at these consecutive offsets from each start hold no NaN."""
    gaps_before = np.concatenate([[0], np.cumsum(np.isnan(values).any(axis=1))])
    return gaps_before[starts + offsets.max() + 1] == gaps_before[starts + offsets.min()]
