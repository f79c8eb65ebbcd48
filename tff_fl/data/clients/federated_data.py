"""What every reader returns."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from tff_fl.data.clients.population import Population
from tff_fl.data.clients.scaling import Scaling

Data = TypeVar("Data", bound="FederatedData")


@dataclasses.dataclass(frozen=True, eq=False)
class FederatedData:
    """A data set, dealt to clients and split.

    Attributes:
      train: The clients that train.
      test: Every client's test examples, or one client named "all" if they belong to none.
      validation: The training examples of the clients held out, or None.
      input_shape: The shape of one example's `x`.
      class_names: The name of each label, or None for regression.
      feature_names: The name of each entry along the last axis of `x`, or None.
      scaling: What the datasets' features were standardised with, or None.
      notes: What the reader dropped, filled in or decided. Show them to the user.
      settings: The options that applied, defaults resolved. They repeat the same data.
      imputed: Whether missing features were filled in with a mean over all training clients.
    """

    train: Population
    test: Population
    validation: Population | None
    input_shape: tuple[int, ...]
    class_names: tuple[str, ...] | None
    feature_names: tuple[str, ...] | None
    scaling: Scaling | None
    notes: tuple[str, ...]
    settings: Mapping[str, Any]
    imputed: bool = dataclasses.field(default=False, kw_only=True)
    # No argument, so that a changed copy from `dataclasses.replace` does not inherit it.
    _source_digest: str | None = dataclasses.field(default=None, init=False, repr=False)

    @property
    def num_classes(self) -> int | None:
        return None if self.class_names is None else len(self.class_names)

    def fingerprint(self) -> str:
        """A hex digest of the examples and of who holds which. File names play no part."""
        arrays = [*self.train._examples.content(), *(self.scaling or ())]
        holders = []
        for population in (self.train, self.test, self.validation):
            if population is not None:
                ids = population.ids.tolist()
                holders.append([(id, population.name(id)) for id in ids])
                arrays += [population._rows_of(id).astype(np.int64) for id in ids]
        return _digest([self.class_names, holders], arrays)


def with_source(data: Data, names: Any, arrays: Sequence[np.ndarray]) -> Data:
    """Notes a digest of the options and of what was read, by which reports know another split."""
    options = sorted(item for item in data.settings.items() if item[0] != "seed")
    object.__setattr__(data, "_source_digest", _digest([repr(options), names], arrays)[:24])
    return data


def source_digest(data: FederatedData) -> str | None:
    return data._source_digest


def _digest(names: list[Any], arrays: Sequence[np.ndarray]) -> str:
    layout = [(array.dtype.str, array.shape) for array in arrays]
    digest = hashlib.sha256(json.dumps([*names, layout]).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
