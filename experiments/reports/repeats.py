"""Decides whether two runs are one experiment with two seeds."""

from typing import Any

from tff_fl import behaviour

from ..cli.run_flags import DIGEST_WITH_SEED_0
from .recorded import INCIDENTAL, Run


def settings_of(run: Run) -> dict[str, str]:
    return {name: value for name, value in run.flags.items() if name not in INCIDENTAL}


def is_repeat(first: Run, second: Run) -> bool:
    return (
        bool(settings_of(first))
        # The same seed twice is a copy or a second runtime, and would shrink the spread.
        and first.flags.get("seed") != second.flags.get("seed")
        and (first.rounds, first.finished) == (second.rounds, second.finished)
        and settings_of(first) | {"data": ""} == settings_of(second) | {"data": ""}
        and _algorithm(first) == _algorithm(second)
        and _same_data(first, second)
        and _same_model(first, second)
    )


def _algorithm(run: Run) -> dict[str, Any]:
    """Less what the seed decides: how many clients get examples, and so a built-in graph."""
    by_seed = {"seed", "population"}
    if run.flags.get("topology") in ("complete", "ring", "torus", "star", "erdos_renyi"):
        by_seed.add("mixing")
    return {name: v for name, v in run.record.get("algorithm", {}).items() if name not in by_seed}


def _same_data(first: Run, second: Run) -> bool:
    digests = _digest_with_seed_0(first), _digest_with_seed_0(second)
    if all(digests):
        return digests[0] == digests[1]
    # The first release stored none. Unless clients are held out, the seed leaves the size alone.
    size_varies = first.flags.get("validation_fraction") != "0.0"
    return first.flags.get("data") == second.flags.get("data") and (
        size_varies or first.training_examples == second.training_examples
    )


def _digest_with_seed_0(run: Run) -> str | None:
    if run.flags.get("seed") == "0":
        return run.record["data set"].get("the digest of the examples")
    return run.record.get("provenance", {}).get(DIGEST_WITH_SEED_0)


def _same_model(first: Run, second: Run) -> bool:
    if "max_keys" in first.flags:  # The text binary has one model, sized by the seed's vocabulary.
        return True
    figures = (run.record.get(behaviour.SECTION, {}) for run in (first, second))
    one, other = (behaviour.with_stable_names(r.record.get("model", {})) for r in (first, second))
    return one == other and not behaviour.differences(*figures)
