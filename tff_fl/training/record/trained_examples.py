"""The digests of the examples that a model trained on, and which of other examples are those."""

import dataclasses
import hashlib
import json
from pathlib import Path

import numpy as np
import tree

from tff_fl._internal.array_files import read_arrays, write_arrays
from tff_fl.data import FederatedData, Population
from tff_fl.data.clients.digests import example_digests, feature_key
from tff_fl.data.clients.names import Names

_FREQUENT = 10  # So many trained examples with the same inputs are no copies of one observation.
_SMALL_SHARE = 0.1


class CannotTellError(Exception):
    """Nothing shows whether a model trained on some examples. The message is the reason."""


@dataclasses.dataclass(frozen=True)
class TrainedExamples:
    """A multiset of examples, without their content.

    Attributes:
      digests: Those of the distinct inputs, ascending.
      counts: How many examples have each.
      clients: The digests of the clients' names, if the data gave them any.
      form: A digest of the inputs' shape and names. Digests of another form mean nothing.
    """

    digests: np.ndarray
    counts: np.ndarray
    clients: np.ndarray
    form: str

    @classmethod
    def of(cls, data: FederatedData) -> "TrainedExamples":
        """All examples of the training clients, whether or not a round has sampled them."""
        digests, counts = np.unique(_digests(data, data.train), return_counts=True)
        return cls(digests, counts, _client_digests(data), _form(data))

    @classmethod
    def read(cls, path: Path) -> "TrainedExamples | None":
        """Reads what `write` stored. Returns None if the file is missing or unreadable."""
        try:
            arrays = read_arrays(path) or {}
            return cls(arrays["digests"], arrays["counts"], arrays["clients"], str(arrays["form"]))
        except (KeyError, OSError):
            return None

    def write(self, path: Path) -> None:
        counts = self.counts.astype(np.min_scalar_type(self.counts.max(initial=0)))
        write_arrays(path, vars(self) | {"counts": counts})

    def joined(self, other: "TrainedExamples") -> "TrainedExamples":
        """The examples of both, of which a common one counts once."""
        self._require_form(other.form)
        digests = np.union1d(self.digests, other.digests)
        counts = np.maximum(self._counts_of(digests), other._counts_of(digests))
        return TrainedExamples(digests, counts, np.union1d(self.clients, other.clients), self.form)

    def shares_clients(self, data: FederatedData) -> bool:
        return bool(np.isin(_client_digests(data), self.clients).any())

    def has_equals_in(self, data: FederatedData, population: Population) -> bool:
        self._require_form(_form(data))
        return bool(self._counts_of(_digests(data, population)).any())

    def among(self, data: FederatedData, population: Population) -> np.ndarray:
        """Marks those of a population's examples, in the order of its rows, that are trained ones.

        A match with a rare row is a copy. One with a frequent row, such as a row of missing
        values, may be either, and so may any match in data with few distinct rows.
        """
        self._require_form(_form(data))
        counts = self._counts_of(_digests(data, population))
        is_equal, is_frequent = counts > 0, counts >= _FREQUENT
        repeats = self.counts[(self.counts > 1) & (self.counts < _FREQUENT)].sum()
        is_doubtful = is_equal if repeats > _SMALL_SHARE * self.counts.sum() else is_frequent
        if is_doubtful.sum() > _SMALL_SHARE * len(counts):
            if population is not data.train and self._are_just_those_of(data):
                return np.zeros_like(is_equal)
            raise CannotTellError(
                f"{is_equal.sum():,} of {len(counts):,} equal its training examples, and equal "
                "rows are too common in this data to tell copies from new observations"
            )
        is_copy = is_equal & ~is_frequent
        # Where copies make up most of the examples, they would leave the frequent rows dominant.
        return is_copy if is_frequent.sum() <= _SMALL_SHARE * (~is_copy).sum() else is_equal

    def _are_just_those_of(self, data: FederatedData) -> bool:
        """Whether these are just its training examples, so that it is split as the model's was."""
        digests, counts = np.unique(_digests(data, data.train), return_counts=True)
        return np.array_equal(digests, self.digests) and np.array_equal(counts, self.counts)

    def _counts_of(self, digests: np.ndarray) -> np.ndarray:
        places = np.searchsorted(self.digests, digests).clip(max=len(self.digests) - 1)
        return np.where(self.digests[places] == digests, self.counts[places], 0).astype(np.int64)

    def _require_form(self, form: str) -> None:
        if form != self.form:
            raise CannotTellError("its inputs had another shape, other names or other tokens")


def _digests(data: FederatedData, population: Population) -> np.ndarray:
    return example_digests(population._examples, population._rows.rows, data.feature_names)


def _client_digests(data: FederatedData) -> np.ndarray:
    if data.settings.get("partition", "natural") != "natural":
        return np.zeros(0, np.uint64)
    names = Names.of(data.train._names)[data.train.ids].as_list()
    hashed = (hashlib.sha256(name.encode(errors="backslashreplace")).digest()[:8] for name in names)
    return np.unique(np.frombuffer(b"".join(hashed), "<u8"))


def _form(data: FederatedData) -> str:
    shapes = [part.shape[1:] for part in tree.flatten(data.train._examples.take(np.arange(0))[0])]
    names = sorted(map(feature_key, data.feature_names or ()))
    described = json.dumps([shapes, names, getattr(data, "vocabulary", None)])
    return hashlib.sha256(described.encode()).hexdigest()[:24]
