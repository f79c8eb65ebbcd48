"""The flags that choose an algorithm, and the process that they describe."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tff_fl

from .aggregation_flags import Aggregation
from .optimizer_flags import read_optimizer
from .options import Flag, Options
from .user_code import import_function

# Listed here too, so that a slip shows before TensorFlow starts.
_SELECTIONS = ("random", "shared", "static", "rolling", "importance", "blocks")
_SUBMODEL, _GOSSIP = "--algorithm=submodel", "--algorithm=gossip"
FLAGS = [
    Flag("algorithm", ("submodel", "fed_avg", "fed_sgd", "scaffold", "gossip"), "submodel", ""),
    Flag(
        "keep",
        "repeated",
        "0.8",
        "A fraction, or units by layer: conv_2=16,dense=410. Repeat it for tiers.",
        _SUBMODEL,
    ),
    Flag("selection", str, "random", f"{', '.join(_SELECTIONS)}, module:function.", _SUBMODEL),
    Flag("average", ("holders", "cohort"), "holders", "Whom an entry is averaged over.", _SUBMODEL),
    Flag("rescale", ("sqrt", "linear", "none"), "sqrt", "Makes up for the cut units.", _SUBMODEL),
    Flag(
        "client_weighting",
        ("examples", "uniform"),
        None,
        "By default examples, but uniform for scaffold and under noise.",
        "an algorithm other than gossip",
        brief=False,
    ),
    Flag("proximal_strength", float, 0.0, "FedProx's mu.", "--algorithm=fed_avg", False, minimum=0),
    Flag(
        "topology",
        str,
        "ring",
        "complete, ring, torus, star, erdos_renyi, or an edge-list file.",
        _GOSSIP,
        brief=False,
    ),
    Flag("init", ("shared", "independent", "scaled"), "shared", "Of the nodes.", _GOSSIP, False),
]


class Algorithm:
    """Reads its flags at once, and builds the process later, when TensorFlow has started."""

    def __init__(self, options: Options) -> None:
        name = self.name = options.take("algorithm")
        self.aggregation = (
            Aggregation.read(options) if name in ("fed_avg", "submodel") else Aggregation()
        )
        private = self.aggregation.noise_multiplier is not None
        arguments = self._arguments = {"seed": options.take("seed")}
        self._optimizers = {}
        if name != "fed_sgd":
            self._optimizers["client_optimizer"] = read_optimizer(options, "client")
            arguments["client_learning_rate_decay"] = options.take("client_learning_rate_decay")
        if name != "gossip":
            sgd_rate = 0.1 if name == "fed_sgd" else None  # Its server steps along raw gradients.
            self._optimizers["server_optimizer"] = read_optimizer(options, "server", sgd_rate)
            weighting = "uniform" if private or name == "scaffold" else "examples"
            arguments["client_weighting"] = options.take("client_weighting", weighting)
        if name == "fed_avg":
            arguments["proximal_strength"] = options.take("proximal_strength")
        elif name == "submodel":
            arguments |= _submodel_arguments(options, private)
        elif name == "gossip":
            arguments["init"] = options.take("init")
            self._topology = options.take("topology")
        for flag, needed in ("client_weighting", "uniform"), ("average", "cohort"):
            if private and arguments.get(flag, needed) != needed:
                raise ValueError(
                    f"Epsilon would not hold with --{flag}={arguments[flag]}, whose divisor "
                    f"depends on the clients and gets no noise. Pass --{flag}={needed}."
                )

    def build(
        self, model_fn: Any, population: int, rounds: Mapping[str, int], output_dir: Path
    ) -> Any:
        arguments = self._arguments | {name: build() for name, build in self._optimizers.items()}
        if aggregator := self.aggregation.factory(rounds["clients_per_round"]):
            arguments["aggregator"] = aggregator
        if ":" in arguments.get("selection", ""):
            arguments["selection"] = import_function("selection", arguments["selection"])
        if self.name == "scaffold":
            length = {name: rounds[name] for name in ("total_rounds", "rounds_per_checkpoint")}
            store = tff_fl.DiskStore(output_dir / "store", **length)
            arguments |= {"population": population, "store": store}
        if self.name == "gossip":
            seed = arguments["seed"]
            arguments["mixing"] = tff_fl.mixing_matrix(self._topology, population, seed=seed)
        builder = "submodel_fed_avg" if self.name == "submodel" else self.name
        return getattr(tff_fl, f"build_{builder}")(model_fn, **arguments)


def _submodel_arguments(options: Options, private: bool) -> dict[str, Any]:
    selection = options.take("selection")
    if selection not in _SELECTIONS and ":" not in selection:
        raise ValueError(
            f"--selection={selection} is unknown. Use {', '.join(_SELECTIONS)} or "
            "package.module:function."
        )
    tiers = [parse_keep(text) for text in options.take("keep")]
    return {
        "keep": tiers if len(tiers) > 1 else tiers[0],
        "selection": selection,
        "average": options.take("average", "cohort" if private else None),
        "rescale": options.take("rescale"),
    }


def parse_keep(text: str, flag: str = "keep") -> float | dict[str, float]:
    """`0.8`, or `conv_2=16,dense=0.5`, where a whole number counts units."""
    on_tiers = " For tiers, repeat the flag." if flag == "keep" else ""
    try:
        if "=" not in text:
            return float(text)
        pairs = [[word.strip() for word in pair.split("=")] for pair in text.split(",")]
        sizes = {layer: int(size) if size.isdecimal() else float(size) for layer, size in pairs}
    except ValueError:
        raise ValueError(
            f"--{flag}={text} cannot be read. Give a fraction such as 0.8, or units by layer such "
            f"as conv_2=16,dense=410.{on_tiers}"
        ) from None
    if len(sizes) < len(pairs):
        raise ValueError(f"--{flag}={text} names a layer twice.{on_tiers or ' Name it once.'}")
    return sizes
