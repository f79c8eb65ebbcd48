"""The flags of the clients' and the server's optimizers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .options import Flag, Options

# {optimizer: {flag: default}}. The defaults are TFF's.
_OWN_FLAGS: dict[str, dict[str, float]] = {
    "sgd": {"momentum": 0.0},
    "adam": {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7},
    "adagrad": {"initial_accumulator": 0.1, "epsilon": 1e-7},
    "yogi": {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-3, "initial_accumulator": 1e-6},
}
_SGD_RATE = {"client": 0.1, "server": 1.0}
_ADAPTIVE_RATE = {"client": 0.001, "server": 0.01}
_UNLESS = {"client": "an algorithm other than fed_sgd", "server": "an algorithm other than gossip"}
_MEANINGS = {
    "momentum": "0 by default.",
    "beta_1": "The first moment's decay; 0.9 by default.",
    "beta_2": "The second moment's decay; 0.999 by default.",
    "epsilon": "1e-7 by default, and 1e-3 for yogi.",
    "initial_accumulator": "0.1 by default, and 1e-6 for yogi.",
}


def _flags_of(side: str) -> list[Flag]:
    rate = f"By default {_SGD_RATE[side]} for sgd, else {_ADAPTIVE_RATE[side]}."
    rate += " For fed_sgd with sgd, 0.1." if side == "server" else ""
    declared = [
        Flag(f"{side}_optimizer", tuple(_OWN_FLAGS), "sgd", "", _UNLESS[side]),
        Flag(f"{side}_learning_rate", float, None, rate, _UNLESS[side], minimum=0),
    ]
    for name, meaning in _MEANINGS.items():
        users = " or ".join(kind for kind, own in _OWN_FLAGS.items() if name in own)
        needs = f"--{side}_optimizer={users}, and {_UNLESS[side]}"
        declared.append(Flag(f"{side}_{name}", float, None, meaning, needs, brief=False, minimum=0))
    return declared


FLAGS = [
    *_flags_of("client"),
    Flag(
        "client_learning_rate_decay",
        float,
        1.0,
        "The factor on the clients' rate after each round, such as 0.998.",
        _UNLESS["client"],
        brief=False,
    ),
    *_flags_of("server"),
]


def read_optimizer(options: Options, side: str, sgd_rate: float | None = None) -> Callable[[], Any]:
    """Reads the flags now; the result builds the optimizer once TensorFlow has started."""
    kind = options.take(f"{side}_optimizer")
    default_rate = (sgd_rate or _SGD_RATE[side]) if kind == "sgd" else _ADAPTIVE_RATE[side]
    rate = options.take(f"{side}_learning_rate", default_rate)
    own = {name: options.take(f"{side}_{name}", value) for name, value in _OWN_FLAGS[kind].items()}
    for name in own.keys() & {"momentum", "beta_1", "beta_2"}:
        if own[name] >= 1:
            raise ValueError(f"--{side}_{name} is {own[name]}; give a number below 1.")
    if "epsilon" in own and np.float32(own["epsilon"]) == 0:
        raise ValueError(
            f"--{side}_epsilon is {own['epsilon']:g}, so a weight with no gradient would become "
            "0 / 0. Give a small number above 0, such as 1e-7."
        )
    if "initial_accumulator" in own:
        own["initial_preconditioner_value"] = own.pop("initial_accumulator")

    def build() -> Any:
        import tensorflow_federated as tff

        if kind == "sgd":
            return tff.learning.optimizers.build_sgdm(rate, own["momentum"] or None)
        return getattr(tff.learning.optimizers, f"build_{kind}")(rate, **own)

    return build
