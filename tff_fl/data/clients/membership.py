"""Which clients a data set has, over its populations for training, validation and testing."""

import numpy as np

from tff_fl._internal.checks import is_integer
from tff_fl.data.clients.federated_data import FederatedData
from tff_fl.data.clients.population import Population


def has_client(population: Population, id: int) -> bool:
    at = population.ids.searchsorted(id)
    return bool(at < len(population) and population.ids[at] == id)


def has_pooled_test(data: FederatedData) -> bool:
    return len(data.test) == 1 and not any(
        has_client(each, data.test.ids[0]) for each in (data.train, data.validation) if each
    )


def only_tested(data: FederatedData) -> int:
    """How many clients have test examples and no others."""
    holders = np.concatenate([each.ids for each in (data.train, data.validation) if each])
    return len(np.setdiff1d(data.test.ids, holders))


def client_ids(data: FederatedData) -> np.ndarray:
    return np.unique(np.concatenate([each.ids for each in _of_clients(data)]))


def require_client(data: FederatedData, id: int) -> None:
    if not (is_integer(id) and any(has_client(each, id) for each in _of_clients(data))):
        last = client_ids(data)[-1]
        raise ValueError(f"No client has the id {id!r}. Give a whole number from 0 to {last}.")


def _of_clients(data: FederatedData) -> list[Population]:
    populations = data.train, data.validation, None if has_pooled_test(data) else data.test
    return [each for each in populations if each]
