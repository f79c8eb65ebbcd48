"""Opens a run that began when fewer layers could be cut, so that its `keep` meant other slices."""

import dataclasses
from pathlib import Path
from typing import Any

from tff_fl import behaviour
from tff_fl.algorithms.submodel import build_submodel_fed_avg
from tff_fl.local.model_spec import ModelSpec
from tff_fl.rounds.info import Process, ProcessInfo, Trained, Variant
from tff_fl.rounds.round import is_built
from tff_fl.slicing.keep import first_release_keep
from tff_fl.slicing.layout import Layout
from tff_fl.training import folder, probe


def changed_keep(path: Path, info: ProcessInfo) -> Any:
    """The `keep` that now gives the slices of the run in `path`. None if its own still does."""
    stored, keep = folder.trained_record(path), info.settings.get("keep")
    if not stored or probe.RECENT_RULES in stored.get(behaviour.SECTION, {}):
        return None
    if keep is None or not info.name.endswith(build_submodel_fed_avg.__name__):
        return None
    layout = Layout(ModelSpec(info.model_fn, recheck=False).keras_model)
    if isinstance(keep, list | tuple):
        tiers = [first_release_keep(layout, each) for each in keep]
        return None if tiers == list(keep) else tiers
    return None if (old := first_release_keep(layout, keep)) == keep else old


def as_then(process: Process, info: ProcessInfo, keep: Any) -> tuple[Process | None, ProcessInfo]:
    """The process and the info that cut by `keep`, under the names that the run gave the models.

    Only a builder's own process can be built anew, so for any other the first is None.
    """
    settings = {**info.settings, "keep": keep}
    if info.privacy:
        settings |= {"privacy": info.privacy, "aggregator": None}
    then: Any = build_submodel_fed_avg(info.model_fn, **settings)
    names = zip(then.info.tier_names, info.tier_names, strict=True)
    suffixes = {"": ""} | {f"_keep_{ours}": f"_keep_{theirs}" for ours, theirs in names}

    def variants(trained: Trained) -> list[Variant]:
        if settings.get("selection") == "blocks":  # The ensemble depends on the cut.
            trained = dataclasses.replace(trained, weights=then.get_model_weights(trained.state))
        return [each._replace(suffix=suffixes[each.suffix]) for each in then.info.variants(trained)]

    theirs = {"choices": then.info.choices, "summary": then.info.summary}
    old = dataclasses.replace(info, variants=variants, personal=None, **theirs)
    return then if is_built(process) and not info.personal else None, old


def refusal(path: Path, info: ProcessInfo, keep: Any) -> ValueError:
    return ValueError(
        f"{path} cannot train further: keep={info.settings['keep']} now also cuts layers that "
        f"stayed whole when that run began, and its round is your own. keep={keep} gives its cut. "
        "Start a run with that in another output_dir, or finish this one with the release that "
        "began it."
    )
