"""Puts a round and its process together from a builder's arguments, which it reads by name."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow_federated as tff

from tff_fl._internal.subclasses import overrides
from tff_fl.algorithms.choices import choices_of
from tff_fl.client.costs import client_costs, training_operations
from tff_fl.client.optimizers import ClientOptimizer
from tff_fl.client.population import Members
from tff_fl.client.rule import Rule
from tff_fl.client.rule_chain import RuleChain, some_rule
from tff_fl.client.setup import ClientSetup
from tff_fl.client.slicer import Slicer
from tff_fl.client.spec import ModelSpec, Weights
from tff_fl.client.trained_layers import LayerChoice, TrainedLayers
from tff_fl.evaluation.widths import Widths
from tff_fl.rounds import observed, personal, process, robust
from tff_fl.rounds.aggregation import Aggregation, factory_of
from tff_fl.rounds.info import ProcessInfo
from tff_fl.rounds.mean import by_holders
from tff_fl.rounds.round import Round
from tff_fl.rounds.server import Server
from tff_fl.selections.base import Selection
from tff_fl.slicing.pinned import selection_for
from tff_fl.slicing.selection import BUILT_IN, as_selection
from tff_fl.slicing.slicers.blocks import Blocks
from tff_fl.slicing.slicers.depth import Depth, ExitLosses
from tff_fl.slicing.slicers.keys import as_keys
from tff_fl.slicing.slicers.rows import Rows
from tff_fl.slicing.slicers.tier_layers import TierLayers
from tff_fl.slicing.slicers.units import Units
from tff_fl.stores.client_states import ClientStates

Arguments: TypeAlias = Mapping[str, Any]
BuiltProcess: TypeAlias = tff.learning.templates.LearningProcess | process.StatefulProcess


def spec_for(given: Arguments) -> ModelSpec:
    return ModelSpec(given["model_fn"], given.get("seed", 0))


def whole_model(given: Arguments) -> Slicer:
    """Everybody holds everything, so holders matter only if clients train a part."""
    trains_part = some_rule(given.get("rules", ()), "trains_part")
    return Slicer(spec_for(given), trains_part or given.get("train_layers") is not None)


def submodels(given: Arguments) -> Slicer:
    """The slicer that `keep`, `keys`, `selection` and their like ask for."""
    selection = as_selection(selection_for(given["selection"], given["keep"]))
    chooses, requests = (overrides(selection, Selection, hook) for hook in ("choose", "request"))
    if given.get("exits") is not None:
        return _depth(given, selection)
    if given.get("keys") is None:
        if requests and not chooses:
            raise ValueError(
                f"The selection {selection.name!r} chooses keys, and there are none. Give keys, "
                "or give it the method choose(context)."
            )
        return _units(given, selection)
    keys, tier_of = as_keys(given["keys"]), given.get("tier_of")
    if given["keep"] is None and given.get("submodel_fn") is None:
        unused = ["tier_layers"] * bool(given.get("tier_layers"))
        unused += ["rescale"] * (given["rescale"] != "sqrt")
        unused += ["selection"] * (given["selection"] is not None and not requests)
        if unused:
            raise ValueError(f"{unused[0]} concerns units. Give keep as well, or leave it out.")
        return Rows(Slicer(spec_for(given), by_holders(given["average"])), keys, selection, tier_of)
    if selection.forms_ensemble:
        raise ValueError("Blocks share no table, so they take no keys. Use another selection.")
    of_units = selection if chooses else as_selection(selection_for(None, given["keep"]))
    if isinstance(given["keep"], list | tuple):
        return Rows(_units(given, of_units), keys, selection)
    return Rows(_units({**given, "tier_of": None}, of_units), keys, selection, tier_of)


def _depth(given: Arguments, selection: Selection) -> Depth:
    others = [name for name in ("submodel_fn", "keys", "tier_layers") if given.get(name)]
    for name in others + ["the selection 'blocks'"] * selection.forms_ensemble:
        raise ValueError(f"exits does not combine with {name}. Leave out the one or the other.")
    return Depth(
        spec_for(given),
        given["keep"],
        given["exits"],
        tier_of=given.get("tier_of"),
        selection=selection,
        by_holders=by_holders(given["average"]),
        rescale=given["rescale"],
    )


def _units(given: Arguments, selection: Selection) -> Units:
    sizes = spec_for(given), given.get("submodel_fn"), given["keep"], given.get("tier_of")
    of_units = *sizes, selection, by_holders(given.get("average", "holders"))
    rescale, names = given.get("rescale", "sqrt"), given.get("tier_layers")
    if not names:
        return (Blocks if selection.forms_ensemble else Units)(*of_units, rescale)
    if selection.forms_ensemble:
        raise ValueError("Blocks are the same in every tier. Leave out tier_layers.")
    return TierLayers(
        *of_units,
        rescale,
        names=[names] if isinstance(names, str) else names,
        with_narrower=some_rule(given["rules"], "trains_narrower"),
    )


def setup_for(
    slicer: Slicer,
    given: Arguments,
    first_rules: Sequence[Rule] = (),
    train: Callable[[Any], Weights] | None = None,
) -> tuple[ClientSetup, Aggregation]:
    """What clients do, and how their updates combine. `train` takes the place of their steps."""
    rules = given.get("rules", ())
    first_rules = [ExitLosses(), *first_rules] if slicer.exits(0) else first_rules
    layers = (
        None if given.get("train_layers") is None else LayerChoice(given["train_layers"], slicer)
    )
    first_rules = [TrainedLayers(layers, slicer.spec.seed), *first_rules] if layers else first_rules
    chain = RuleChain(
        slicer, [*first_rules, *rules] if first_rules else rules, given.get("population")
    )
    if chain.is_personal and slicer.cuts_classes:
        raise ValueError(
            "A personal model is tested on all classes, and with keys on an output a client holds "
            "only some. Give the output no keys, or leave out the personal rule."
        )
    aggregation = Aggregation(
        slicer,
        chain,
        given["client_weighting"],
        given.get("aggregator"),
        given.get("privacy"),
        is_asynchronous="buffer_size" in given,
    )
    optimizer = None
    if train is None:
        decay, schedule = given["client_learning_rate_decay"], given.get("client_schedule")
        optimizer = ClientOptimizer(given["client_optimizer"], decay, schedule)
    return ClientSetup(slicer, chain, optimizer, aggregation.terms, train, layers), aggregation


def round_for(slicer: Slicer, given: Arguments, **options: Any) -> Round:
    """`options` are those of `setup_for`."""
    setup, aggregation = setup_for(slicer, given, **options)
    optimizer, schedule = given["server_optimizer"], given.get("server_schedule")
    server = Server(slicer.spec, optimizer, schedule, constrained=setup.optimizer is None)
    return Round(setup, aggregation, server)


def process_for(builder: Callable[..., Any], given: Arguments, the_round: Round) -> BuiltProcess:
    return process.around(the_round, info_for(builder, given, the_round))


def info_for(builder: Callable[..., Any], given: Arguments, the_round: Round) -> ProcessInfo:
    """All that a run needs to know of the process that `builder(**given)` makes of this round."""
    setup, rules = the_round.setup, the_round.setup.rules
    states = None
    if rules.client_states:
        assert setup.optimizer is not None
        states = ClientStates(
            rules.client_states,
            rules.members.count if rules.members else None,
            given.get("store"),
            (setup.terms.weighting, setup.optimizer.decay),
            rules.client_states_for,
        )
    elif given.get("store") is not None:
        raise ValueError("No rule keeps state on clients, so nothing would go into store.")
    require_trainable = None
    if aggregator := the_round.mean.robust:
        of_round = aggregator, the_round.select.of_units, the_round.initialize
        require_trainable = functools.partial(robust.require_trainable, *of_round)
    varies = setup.layers is not None and setup.layers.varies
    return ProcessInfo(
        **described(builder, given),
        **_facts_of_parts(setup),
        client_states=states,
        personal=personal.PersonalModels(the_round, states) if rules.is_personal else None,
        observer=observed.Observer(the_round, states),
        presence=rules.presence,
        stale_statistics=rules.has("evaluated_weights"),
        operations=functools.partial(training_operations, setup),
        client_costs=functools.partial(client_costs, setup) if varies else None,
        buffer_size=given.get("buffer_size"),
        require_trainable=require_trainable,
    )


def _facts_of_parts(setup: ClientSetup) -> dict[str, Any]:
    """The fields of a `ProcessInfo` that concern the clients' parts."""
    slicer, units = setup.slicer, setup.slicer.without_keys
    facts = Widths(units, setup.rules).facts(slicer.inner_tier) if isinstance(units, Units) else {}
    return facts | {
        "tier_names": slicer.tier_names(),
        "plans": slicer.recorded_plans(),
        "tiers_of": slicer.tiers_of if slicer.listed_tiers else None,
        "choices": functools.partial(choices_of, setup),
    }


def described(builder: Callable[..., Any], arguments: Arguments) -> dict[str, Any]:
    """The fields of a `ProcessInfo` that follow from a builder's call.

    The settings leave out defaults, so that a new argument refuses no stored run.
    """
    given, privacy = dict(arguments), arguments.get("privacy")
    if "aggregator" in given:
        given["aggregator"] = factory_of(given["aggregator"], privacy)
    if "rules" in given and not given["rules"]:
        given |= {"rules": (), "population": None}
    if given.get("population") is not None:  # The data's record has the ids.
        given["population"] = Members(given["population"]).count
    if "selection" in given:  # A stored run that names none has "random", whatever its tiers.
        selection = selection_for(given["selection"], given["keep"])
        selection = next((name for name, its in BUILT_IN.items() if its == selection), selection)
        given["selection"] = None if selection == "random" else selection
    parameters = inspect.signature(builder).parameters
    settings = {
        name: given[name]
        for name, parameter in parameters.items()
        if name not in ("model_fn", "store", "privacy") and not _is(given[name], parameter.default)
    }
    return {
        "name": builder.__name__,
        "model_fn": given["model_fn"],
        "settings": settings,
        "seed": given["seed"],
        "cohort_size": privacy and privacy.clients_per_round,
        "privacy": privacy,
        "build_again": functools.partial(builder, **{name: arguments[name] for name in parameters}),
    }


def _is(value: Any, default: Any) -> bool:
    return value is default or (isinstance(default, str | int | float | tuple) and value == default)
