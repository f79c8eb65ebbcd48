"""The builder that `--algorithm` names, and which arguments it takes."""

import ast
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tff_fl

from .options import Options
from .specs import Part, Spec

ALGORITHMS = ["submodel", "fed_avg", "fed_sgd", "scaffold", "gossip"]
_FUNCTIONS = {"submodel": "build_submodel_fed_avg", "keyed": "build_keyed_fed_avg"}


@dataclasses.dataclass(frozen=True)
class Builder:
    """One of tff_fl's builders.

    Attributes:
      name: What `--algorithm` calls it.
      function: Its name in `tff_fl`.
      parameters: Its keyword parameters, each with the source of its default, or None.
    """

    name: str
    function: str
    parameters: Mapping[str, str | None]

    @property
    def trains_locally(self) -> bool:
        """Whether clients take steps, where those of FedSGD send one gradient."""
        return self.names("client_optimizer")

    @property
    def client_weighting(self) -> str:
        """The default of `--client_weighting`."""
        return ast.literal_eval(self.parameters.get("client_weighting") or "'examples'")

    def names(self, argument: str) -> bool:
        """Whether it has a parameter of that name."""
        return argument in self.parameters

    def takes(self, argument: str) -> bool:
        """Whether it accepts the argument, by name or among its `**arguments`."""
        return self.names(argument)

    def wants(self, argument: str, options: Options) -> bool:
        """Whether it is to get the value of the argument's flag."""
        return self.names(argument) and _flag_of(argument) in options.flags

    def population(self, ids: Any, has_rules: bool) -> Any:
        """Returns its argument `population`, or None if it is to get none."""
        is_asked = self.names("population") and (has_rules or self.parameters["population"] is None)
        return ids if is_asked else None

    def call(self, model_fn: Any, arguments: Mapping[str, Any]) -> Any:
        """Builds the process."""
        return getattr(tff_fl, self.function)(model_fn, **arguments)


@dataclasses.dataclass(frozen=True)
class OwnBuilder(Builder):
    """A builder of the user's. Its own defaults stand unless a flag is given."""

    part: Part

    @property
    def trains_locally(self) -> bool:
        return True

    def takes(self, argument: str) -> bool:
        return self.names(argument) or self.part.takes_any

    def wants(self, argument: str, options: Options) -> bool:
        flag = _flag_of(argument)
        if flag not in options.flags or not self.takes(argument):
            return False
        return options.given(flag) or self.part.requires(argument)

    def population(self, ids: Any, has_rules: bool) -> Any:
        is_asked = self.names("population") or (has_rules and self.takes("population"))
        return len(ids) if is_asked else None

    def call(self, model_fn: Any, arguments: Mapping[str, Any]) -> Any:
        from tff_fl.rounds import Process
        from tff_fl.rounds.info import info_of

        required = filter(self.part.requires, self.parameters.keys() - self.part.values.keys())
        unset: dict[str, Any] = {name: [] if name == "rules" else None for name in required}
        process = self.part.make()(model_fn, **unset | dict(arguments))
        said = f"--algorithm={self.part.spec}"
        if not isinstance(process, Process):
            raise TypeError(
                f"{said} returned a {type(process).__name__}. Return a process, which has "
                "initialize, next and get_model_weights."
            )
        if arguments.get("privacy") and not getattr(info_of(process), "privacy", None):
            raise ValueError(
                f"{said} was given privacy, and its process's info has none, so no epsilon could "
                "be reported. Pass it on to one of tff_fl's builders, and keep that one's round."
            )
        return process


@functools.cache
def built_in_builder(name: str) -> Builder:
    """Reads a builder's signature from its source, since an import would start TensorFlow."""
    function = _FUNCTIONS.get(name, f"build_{name}")
    _, *module = tff_fl._HOMES[function].split(".")  # type: ignore[attr-defined]
    source = Path(tff_fl.__file__).parent.joinpath(*module).with_suffix(".py").read_bytes()
    functions = (node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef))
    signature = next(node.args for node in functions if node.name == function)
    pairs = zip(signature.kwonlyargs, signature.kw_defaults, strict=True)
    parameters = {each.arg: ast.unparse(default) if default else None for each, default in pairs}
    return Builder(name, function, parameters)


def _buffered(plain: Builder) -> Builder:
    """Returns FedBuff's builder, limited to the whole model or the slices that `plain` has."""
    buffered = built_in_builder("fed_buff")
    kept = {n: v for n, v in buffered.parameters.items() if plain.names(n) or n == "buffer_size"}
    return Builder(plain.name, buffered.function, kept)


def needs(argument: str) -> str:
    """Says which algorithms take this argument, for the help and the refusals of its flags."""
    takers = sorted(name for name in ALGORITHMS if built_in_builder(name).names(argument))
    others = [name for name in ALGORITHMS if name not in takers]
    own = f"or a builder of your own that takes {argument}"
    if len(others) == 1:
        return f"an algorithm other than {others[0]}, {own}"
    return f"--algorithm={' or '.join(takers)}, {own}"


def read_builder(options: Options, built_in: list[str], supplied: Sequence[str] = ()) -> Builder:
    """Reads `--algorithm`. `supplied` are the binary's arguments besides the standard ones."""
    spec = Spec.parse("algorithm", options.take("algorithm"))
    if not spec.is_built_in:
        standard = {name for each in ALGORITHMS for name in built_in_builder(each).parameters}
        by_flags = [name for name in standard if _flag_of(name) in options.flags]
        by_flags += ["buffer_size"] * _is_given(options, "buffer_size")
        options.settle("algorithm", part := Part(spec, [*by_flags, "population", *supplied]))
        return OwnBuilder(spec.name, spec.target, dict.fromkeys(part.parameters), part)
    if spec.target not in built_in:
        raise ValueError(
            f"--algorithm={spec.target} is unknown. Use "
            f"{', '.join([*built_in, 'package.module:builder'])}."
        )
    if spec.fields:
        raise ValueError(f"--algorithm={spec.target} has no fields. Its settings are flags.")
    if spec.target in ("fed_avg", "submodel") and _is_given(options, "buffer_size"):
        _require_bufferable(options)
        return _buffered(built_in_builder(spec.target))
    return built_in_builder(spec.target)


def _is_given(options: Options, flag: str) -> bool:
    return flag in options.flags and options.given(flag)


def _require_bufferable(options: Options) -> None:
    for flag in filter(options.given, ("noise_multiplier", "target_epsilon")):
        raise ValueError(
            f"Epsilon would not hold with --buffer_size, under which fast clients take part more "
            f"often than the accountant assumes. Leave out that or --{flag}."
        )
    instead = {
        "aggregator": "",
        "clip_norm": "",
        "tier_layers": "",
        "train_layers": "",
        "proximal_strength": ", and pass --rule=proximal",
    }
    for flag in (flag for flag in instead if _is_given(options, flag)):
        raise ValueError(f"--buffer_size does not take --{flag}. Leave that out{instead[flag]}.")


def _flag_of(argument: str) -> str:
    renamed = {"mixing": "topology", "rules": "rule", "privacy": "noise_multiplier"}
    renamed["exits"] = "exit_after"
    return renamed.get(argument, argument)
