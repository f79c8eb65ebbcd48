"""The flags that choose an algorithm, and the process that they describe."""

import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tff_fl
from tff_fl._internal.choices import (
    AVERAGES,
    CLIENT_WEIGHTINGS,
    NODE_INITS,
    RESCALE_EXPONENTS,
    SELECTIONS,
    TOPOLOGIES,
)

from . import aggregation_flags
from .builders import ALGORITHMS, Builder, needs
from .command import start_tensorflow
from .optimizer_flags import read_optimizer, read_schedule
from .options import Flag, Options
from .specs import NONE, Part, Spec, read_parts
from .user_code import import_function

_USUAL_KEEP = "0.8"
RULE = Flag(
    "rule",
    "repeated",
    None,
    "A spec, such as proximal,strength=0.1 or module:Class. Repeat it for several, in order.",
    f"{needs('rules')}. SCAFFOLD combines with others as --algorithm=fed_avg --rule=scaffold",
)
FLAGS = [
    Flag("algorithm", str, "submodel", f"{', '.join(ALGORITHMS)}, module:builder."),
    RULE,
    Flag(
        "local_layers",
        list,
        None,
        "Layers that never leave a client, by name or by class.",
        needs("rules"),
        brief=False,
    ),
    Flag(
        "personalize_epochs",
        int,
        None,
        "Tunes a client's model on its training data before its test.",
        needs("rules"),
        brief=False,
        minimum=0,
    ),
    Flag(
        "running_mean",
        float,
        None,
        "Evaluates and saves a running mean of the weights, with this decay, such as 0.95.",
        needs("rules"),
        minimum=0,
    ),
    Flag(
        "keep",
        "repeated",
        _USUAL_KEEP,
        "A fraction, units by layer as in conv_2=16,dense=410, or auto. Repeat it for tiers.",
        needs("keep"),
    ),
    Flag(
        "keys",
        "repeated",
        None,
        "LAYER=COUNT: the rows of that table which a client fetches, or LAYER=100,500 for tiers. "
        "Repeat it for several layers. Units are then cut only if --keep is given.",
        needs("keys"),
    ),
    Flag(
        "train_layers",
        str,
        None,
        "A spec of the layers that a client trains: cyclic, random, last,count=1,3 or module:name.",
        needs("train_layers"),
    ),
    Flag(
        "tier_layers",
        list,
        None,
        "Layers that exist once for each --keep, by name or by class.",
        needs("tier_layers"),
        brief=False,
    ),
    Flag(
        "selection",
        str,
        "random",
        f"A spec: {', '.join(SELECTIONS)} or module:Name. With tiers, static by default.",
        needs("selection"),
    ),
    Flag(
        "average",
        AVERAGES,
        "holders",
        "Whom an entry is averaged over.",
        needs("average"),
    ),
    Flag(
        "rescale",
        tuple(RESCALE_EXPONENTS),
        "sqrt",
        "Makes up for the cut units.",
        f"{needs('rescale')}, and beside --keys or --exit_after a --keep",
    ),
    Flag(
        "client_weighting",
        CLIENT_WEIGHTINGS,
        None,
        "By default examples, but uniform for scaffold, a buffer, a robust aggregator and noise.",
        needs("client_weighting"),
        brief=False,
    ),
    Flag(
        "proximal_strength",
        float,
        0.0,
        "FedProx's mu.",
        f"{needs('proximal_strength')}. Submodels take --rule=proximal,strength=0.1",
        brief=False,
        minimum=0,
    ),
    Flag(
        "topology",
        str,
        "ring",
        f"{', '.join(TOPOLOGIES)}, or an edge-list file.",
        needs("mixing"),
        brief=False,
    ),
    Flag("init", NODE_INITS, "shared", "Of the nodes.", needs("init"), False),
]
IMAGE_FLAGS = [
    Flag("flip_images", bool, False, "Mirrors half of them in training.", needs("rules"), False),
    Flag("shift_images", int, 0, "By up to so many pixels, in training.", needs("rules"), False, 0),
]
# The arguments that a flag of the same name gives.
_PLAIN = (
    "client_learning_rate_decay",
    "client_weighting",
    "proximal_strength",
    "keep",
    "tier_layers",
    "selection",
    "average",
    "rescale",
    "init",
    "buffer_size",
)
_AUTO = "auto"
_SHORT_FOR_RULES = {
    "local_layers": "LocalLayers",
    "personalize_epochs": "FineTune",
    "running_mean": "RunningMean",
}
# Any other divisor depends on the clients, and would get no noise.
_UNDER_NOISE = {"client_weighting": "uniform", "average": "cohort"}


class Algorithm:
    """Reads the flags for the arguments that its builder takes, and builds the process later."""

    def __init__(
        self, options: Options, builder: Builder, client_sgd_rate: float | None = None
    ) -> None:
        self.builder, self._seed = builder, options.take("seed")
        self._aggregation = aggregation_flags.Aggregation.read(options, builder)
        self._arguments = self._read_plain(options)
        self._optimizers: dict[str, Callable[[], Any]] = {}
        # FedSGD's server steps along raw gradients.
        sgd_rates = {"client": client_sgd_rate, "server": None if builder.trains_locally else 0.1}
        for side, rate in sgd_rates.items():
            if builder.takes(f"{side}_optimizer"):
                self._optimizers[f"{side}_optimizer"] = read_optimizer(options, side, rate)
            if builder.takes(f"{side}_schedule") and (schedule := read_schedule(options, side)):
                self._arguments[f"{side}_schedule"] = schedule
        if builder.takes("rules") and (rules := _read_rules(options)):
            self._arguments["rules"] = rules
        self.topology = None
        if builder.wants("mixing", options):
            self.topology = options.take("topology")

    def _read_plain(self, options: Options) -> dict[str, Any]:
        private = self._aggregation.is_private
        defaults = {"client_weighting": self.builder.client_weighting}
        defaults |= _UNDER_NOISE if private else {}
        layers = None
        if self.builder.wants("train_layers", options):
            layers = next((part.make() for part in read_parts(options, "train_layers")), None)
        if layers and self.builder.names("keep") and not _names_a_part(options):
            options.set_default("keep", ["1.0"] * (getattr(layers, "tiers", 0) or 1))
        wanted = [name for name in _PLAIN if self.builder.wants(name, options)]
        keys = _read_keys(options) if self.builder.wants("keys", options) else None
        exits = options.take("exit_after") if self.builder.wants("exits", options) else None
        if (keys or exits) and not _cuts_units(options):
            idle = {"keep", "rescale", *([] if options.given("selection") else ["selection"])}
            wanted = [name for name in wanted if name not in idle]
        if self._aggregation.is_robust:
            defaults["client_weighting"] = "uniform"
            wanted += filter(self.builder.takes, ["client_weighting"])
        if private:  # A builder's **arguments may well lead to FedAvg, which has no average.
            wanted += filter(self.builder.takes, ["client_weighting"])
            wanted += filter(self.builder.names, ["average"])
        if "keep" in wanted and _has_tiers(options) and not _began_at_random(options):
            defaults["selection"] = "static"
        arguments = {name: options.take(name, defaults.get(name)) for name in wanted}
        if "tier_layers" in arguments and not options.given("tier_layers"):
            del arguments["tier_layers"]
        for flag, needed in _UNDER_NOISE.items():
            if private and arguments.get(flag, needed) != needed:
                raise ValueError(
                    f"Epsilon would not hold with --{flag}={arguments[flag]}, whose divisor "
                    f"depends on the clients and gets no noise. Pass --{flag}={needed}."
                )
        if "selection" in arguments:
            arguments["selection"] = _read_selection(options, arguments["selection"])
        if _AUTO in arguments.get("keep", ()):
            if len(arguments["keep"]) > 1:
                raise ValueError("--keep=auto finds all the tiers. Give no other --keep.")
            arguments["keep"] = _AUTO
        elif "keep" in arguments:
            tiers = [parse_keep(text) for text in arguments["keep"]]
            arguments["keep"] = tiers if len(tiers) > 1 else tiers[0]
        if keys:
            _require_equal_tiers(arguments.get("keep"), keys)
            arguments["keys"] = keys
        if layers:
            arguments["train_layers"] = layers
        if exits:
            arguments["exits"] = list(range(1, len(exits) + 2))
            keep = arguments.get("keep")
            if keep == _AUTO or (isinstance(keep, list) and len(keep) != len(exits) + 1):
                raise ValueError(
                    f"--exit_after gives {len(exits) + 1} tiers. Give one size as --keep, or one "
                    "for each tier."
                )
        return arguments

    @property
    def tier_count(self) -> int:
        """The number of tiers, or 0 if all clients get one size."""
        sizes = (
            *map(self._arguments.get, ("keep", "exits")),
            *self._arguments.get("keys", {}).values(),
        )
        return max(len(each) if isinstance(each, list) else 0 for each in sizes)

    @property
    def finds_tiers(self) -> bool:
        """Whether `keep` is still to be found from the devices, and given to `use_keep`."""
        return self._arguments.get("keep") == _AUTO

    @property
    def forms_ensemble(self) -> bool:
        """Whether its selection makes the model an ensemble of blocks. That needs TensorFlow."""
        from tff_fl.slicing.selection import as_selection

        selection = self._arguments.get("selection")
        return selection is not None and as_selection(selection).forms_ensemble

    def use_keep(self, keep: list[float]) -> None:
        self._arguments["keep"] = keep

    def build(
        self,
        model_fn: Any,
        ids: Any,
        clients_per_round: int,
        tiers: Any = None,
        spent: Callable[[], Any] = lambda: 0,
        **known: Any,
    ) -> Any:
        """Builds the process.

        `ids` are the training clients', and `tiers` gives each one's tier. `spent` gives the
        privacy costs of the runs that this one continues. `known` are further arguments, for a
        builder that names them.
        """
        builder, population = self.builder, len(ids)
        arguments = self._arguments | {name: build() for name, build in self._optimizers.items()}
        arguments |= self._aggregation.arguments(clients_per_round, population, spent)
        arguments |= {name: value for name, value in known.items() if builder.names(name)}
        if tiers is not None and self.tier_count:
            if not builder.takes("tier_of"):
                raise ValueError(f"{builder.name} needs the argument tier_of, for these tiers.")
            arguments["tier_of"] = tiers
        if builder.takes("seed"):
            arguments["seed"] = self._seed
        if (clients := builder.population(ids, "rules" in arguments)) is not None:
            arguments["population"] = clients
        if self.topology is not None:
            arguments["mixing"] = tff_fl.mixing_matrix(self.topology, population, seed=self._seed)
        return builder.call(model_fn, arguments)


def _read_selection(options: Options, text: str) -> Any:
    """Returns a built-in selection's name, a plain function, or a `Selection` with its fields.

    The first two are recorded as they were written, which is how stored runs have them.
    """
    spec = Spec.parse("selection", text)
    if spec.is_built_in and spec.target not in SELECTIONS:
        raise ValueError(
            f"--selection={spec.target} is unknown. Use {', '.join(SELECTIONS)} or "
            "package.module:Name."
        )
    if spec.is_built_in and not spec.fields:
        return spec.target
    start_tensorflow()
    if not spec.fields and not inspect.isclass(named := import_function("selection", spec.target)):
        return named
    options.settle("selection", part := Part(spec))
    return part.make()


def _read_keys(options: Options) -> dict[str, int | list[int]] | None:
    """Reads `--keys` as the builders' `keys`. `none` clears those of a default or a flag file."""
    texts = options.take("keys") or [NONE]
    if texts == [NONE]:
        return None
    keys: dict[str, int | list[int]] = {}
    for text in texts:
        layer, _, listed = (part.strip() for part in text.partition("="))
        counts = [int(word) if word.strip().isdecimal() else 0 for word in listed.split(",")]
        if not layer or not all(counts):
            raise ValueError(
                f"--keys={text} cannot be read. Give a layer and a whole number above 0, such as "
                "embedding=500, or embedding=100,500 for tiers. For several layers, repeat the "
                "flag."
            )
        if layer in keys:
            raise ValueError(f"--keys names {layer} twice. For tiers, write {layer}=100,500.")
        keys[layer] = counts if len(counts) > 1 else counts[0]
    return keys


def _names_a_part(options: Options) -> bool:
    others = (flag for flag in ("keys", "exit_after") if flag in options.flags)
    return _cuts_units(options) or any(map(options.take, others))


def _cuts_units(options: Options) -> bool:
    """Whether `--keep` is given, or has another flag's value as its default."""
    keep = options.flags.get("keep")
    return keep is not None and (options.given("keep") or keep.default != _USUAL_KEEP)


def _require_equal_tiers(keep: object, keys: dict[str, int | list[int]]) -> None:
    sizes = {"--keep": keep} | {f"--keys={layer}": counts for layer, counts in keys.items()}
    tiers = {flag: len(each) for flag, each in sizes.items() if isinstance(each, list)}
    if tiers and keep == _AUTO:
        raise ValueError("--keep=auto finds all the tiers. Give each layer of --keys one count.")
    if len(set(tiers.values())) > 1:
        found = " and ".join(f"{flag} has {count}" for flag, count in tiers.items())
        raise ValueError(f"The numbers of tiers differ: {found}. Give each as many, or only one.")


def _has_tiers(options: Options) -> bool:
    keeps = options.take("keep")
    return len(keeps) > 1 or _AUTO in keeps


def _began_at_random(options: Options) -> bool:
    """Whether --output_dir holds a run from when "random" was the default for tiers too."""
    if not options.given("output_dir") or options.take("start_afresh"):
        return False
    try:
        record = json.loads(Path(options.take("output_dir"), "run.json").expanduser().read_bytes())
        return (record["tff_fl_format"], record["setting"]["--selection"]) == (1, "random")
    except (OSError, ValueError, KeyError, TypeError):  # The run says what is wrong with it.
        return False


def _read_rules(options: Options) -> list[Any]:
    rules = [part.make() for part in read_parts(options, "rule")]
    if strength := options.take("client_weight_decay"):
        start_tensorflow()
        rules.append(tff_fl.rules.WeightDecay(strength))
    changes = [options.take(flag.name) for flag in IMAGE_FLAGS if flag.name in options.flags]
    if any(changes):
        start_tensorflow()
        rules.insert(0, tff_fl.rules.Augment(*changes))
    for flag, rule in _SHORT_FOR_RULES.items():
        if flag in options.flags and (value := options.take(flag)) not in (None, []):
            start_tensorflow()
            rules.append(getattr(tff_fl.rules, rule)(value))
    return rules


def parse_keep(text: str, flag: str = "keep") -> float | dict[str, float]:
    """Reads a size such as `0.8` or `conv_2=16,dense=0.5`, where a whole number counts units."""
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
