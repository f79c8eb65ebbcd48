"""Federated training of Keras models that are larger than their clients, on TensorFlow Federated.

Names load at first use, so that importing this package starts neither TensorFlow nor TFF.
"""

import importlib
import importlib.metadata
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tff_fl import data, models, runtime, training
    from tff_fl.evaluation.batch_norm import recompute_batch_norm
    from tff_fl.rounds.client import Client
    from tff_fl.stores.disk import DiskStore
    from tff_fl.evaluation.process import build_evaluation
    from tff_fl.algorithms.fed_avg import build_fed_avg
    from tff_fl.algorithms.fed_sgd import build_fed_sgd
    from tff_fl.algorithms.gossip.builder import build_gossip
    from tff_fl.algorithms.keyed import build_keyed_fed_avg
    from tff_fl.algorithms.gossip.mixing import mixing_matrix
    from tff_fl.algorithms.scaffold import build_scaffold, build_scaffold_round
    from tff_fl.stores.store import MemoryStore
    from tff_fl.algorithms.submodel import (
        build_client_update,
        build_select,
        build_server_update,
        build_sparse_mean,
        build_submodel_fed_avg,
    )
    from tff_fl.local.keras_model import from_keras_model
    from tff_fl.slicing import plan_submodel, register_layer_rule

_TFF_VERSION = "0.87.0"
_SUBPACKAGES = ("data", "models", "runtime", "training")
_HOMES = {
    "Client": "algorithms.client",
    "DiskStore": "algorithms.disk_store",
    "MemoryStore": "algorithms.stores",
    "build_client_update": "algorithms.submodel",
    "build_evaluation": "algorithms.evaluation",
    "build_fed_avg": "algorithms.fed_avg",
    "build_fed_sgd": "algorithms.fed_sgd",
    "build_gossip": "algorithms.gossip",
    "build_keyed_fed_avg": "algorithms.keyed",
    "build_scaffold": "algorithms.scaffold",
    "build_scaffold_round": "algorithms.scaffold",
    "build_select": "algorithms.submodel",
    "build_server_update": "algorithms.submodel",
    "build_sparse_mean": "algorithms.submodel",
    "build_submodel_fed_avg": "algorithms.submodel",
    "from_keras_model": "local.keras_model",
    "mixing_matrix": "algorithms.mixing",
    "plan_submodel": "slicing",
    "recompute_batch_norm": "algorithms.batch_norm",
    "register_layer_rule": "slicing",
}
__all__ = [
    "Client",
    "DiskStore",
    "MemoryStore",
    "build_client_update",
    "build_evaluation",
    "build_fed_avg",
    "build_fed_sgd",
    "build_gossip",
    "build_keyed_fed_avg",
    "build_scaffold",
    "build_scaffold_round",
    "build_select",
    "build_server_update",
    "build_sparse_mean",
    "build_submodel_fed_avg",
    "data",
    "from_keras_model",
    "mixing_matrix",
    "models",
    "plan_submodel",
    "recompute_batch_norm",
    "register_layer_rule",
    "runtime",
    "training",
]


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


def _require_tff() -> None:
    try:
        found = importlib.metadata.version("tensorflow-federated")
    except importlib.metadata.PackageNotFoundError:
        found = "none"
    if found != _TFF_VERSION:
        raise ImportError(
            f"tff_fl needs tensorflow-federated {_TFF_VERSION} and found {found}. "
            f"Run: pip install --no-deps tensorflow-federated=={_TFF_VERSION}"
        )


_require_tff()
