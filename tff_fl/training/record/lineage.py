"""Keeps what a model has trained on, in its run and in those before, out of later tests."""

import contextlib
import dataclasses
import functools
import json
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tff_fl._internal import behaviour, durable
from tff_fl.data import FederatedData, Population, Schema
from tff_fl.data.clients.federated_data import Data, source_digest, with_source
from tff_fl.data.clients.population import only_rows
from tff_fl.data.mapped.examples import MappedExamples
from tff_fl.data.schemas.columns import Column, input_names, scaling_of
from tff_fl.training.output import folder
from tff_fl.training.progress import say
from tff_fl.training.record import describe, upgrade
from tff_fl.training.record.trained_examples import CannotTellError, TrainedExamples

LINEAGE, EXAMPLES = "lineage.json", "trained_examples.npz"
_MEANINGS = (
    *("classes", "output_classes", "features", "targets", "channels", "pixel_range", "background"),
    *("scale_features", "scale_targets", "scale_channels", "scale_pixels", "vocabulary"),
    "items",
)
_MOST_MAPPED_BYTES = 256 * 2**20  # A run does not wait for a pass over larger files.


class ClientUnit(NamedTuple):
    """How a run's examples were grouped into clients.

    Attributes:
      options: From `client_options`. None for an earlier release's run in Python.
      seed: The one that dealt the examples.
      source: The digest of the data before its split, with the reader's options.
      fingerprint: The digest of the examples and of who holds which.
    """

    options: Mapping[str, Any] | None
    seed: int | None
    source: str | None
    fingerprint: str | None

    @classmethod
    def of(cls, data: FederatedData) -> "ClientUnit":
        options, seed = client_options(data.settings), data.settings.get("seed")
        return cls(options, seed, source_digest(data), data.fingerprint()[:24])

    def way_back_from(self, now: "ClientUnit") -> str | None:
        """What would give a later run these clients. None if it has them."""
        if self.fingerprint == now.fingerprint:
            return None
        then, options = self.options or {}, now.options or {}
        if changed := [name for name in then if then[name] != options.get(name)]:
            if then[name := changed[0]] is None:
                return f"Give data whose clients come without a {name}, as that run's did."
            return f"Pass --{name}={then[name]}."
        is_natural = options["partition"] == "natural"
        if is_natural and then:  # A client keeps its name in any other version of the data.
            return None
        if not is_natural and self.seed not in (None, now.seed):
            return f"Deal the data with the seed {self.seed}."
        if self.source and self.source == now.source and (is_natural or self.seed is not None):
            return None
        return "Give the data that it had, unchanged and with the same options."


def client_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a reader that group examples into clients."""
    partition = settings.get("partition", "natural")
    if partition == "natural":
        return {"partition": partition, "client_column": settings.get("client_column") or None}
    names = "partition", "num_clients", "dirichlet_alpha"
    return {name: np.asarray(settings[name]).item() for name in names if name in settings}


class EarlierRun:
    """A run whose model is trained further or measured. As a path, it is that run's folder.

    A subclass that can read the run's data again can answer for runs that list no examples.

    Attributes:
      has_lineage: Whether it has a `lineage.json`, which the runs of earlier releases lack.
      is_private: Whether it was trained with noise, and so reports an epsilon.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = Path(path).expanduser()
        if not (record := folder.trained_record(self.folder)):
            raise FileNotFoundError(f"{self.folder} holds no trained run. Give a run's output_dir.")
        self.record, written = record, _read_lineage(self.folder)
        self.has_lineage = bool(written)
        self._lineage = written or upgrade.lineage_of(self.folder, record, client_options)
        self.is_private: bool = self._lineage["is_private"]

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def fingerprint(self) -> str | None:
        return self.record.get("data set", {}).get(describe.FINGERPRINT)

    @property
    def split_seed(self) -> int | None:
        """The seed that its data was split and dealt with."""
        return self._lineage.get("split_seed")

    @property
    def client_unit(self) -> ClientUnit:
        source = self.record.get("provenance", {}).get(behaviour.SOURCE)
        return ClientUnit(self._lineage.get("clients"), self.split_seed, source, self.fingerprint)

    @property
    def began_from_weights_of_no_run(self) -> bool:
        flags = self.record.get("setting", {})
        is_given = "weights" in self.record.get("loop", {}) or any(
            f"--{flag} (digest)" in flags for flag in ("initial_weights", "model")
        )
        return is_given and not (self._lineage.get("continues") or self.continued())

    def continued(self) -> "EarlierRun | None":
        """The run whose model this one started from."""
        if not self.has_lineage:
            return upgrade.continued_run(self.folder, self.record, type(self))
        if (before := self._lineage.get("continues")) is None:
            return None
        with contextlib.suppress(OSError):
            run = type(self)(os.path.normpath(self.folder.resolve() / before["folder"]))
            if run.fingerprint == before["data"]:
                return run
        raise CannotTellError(
            f"it continues the run at {self.folder / before['folder']}, which is gone or replaced"
        )

    def training_data(self) -> FederatedData:
        """The data as the run had it."""
        raise CannotTellError(
            f"{self.folder} has no {EXAMPLES}, as is so for private runs, large mapped data and "
            "earlier releases"
        )

    def had(self, data: FederatedData) -> bool:
        """Whether those are the run's examples, read, dealt and split as they were then."""
        stored = self.record.get("data set", {})
        return describe.describe_data(data, stored)[describe.FINGERPRINT] == self.fingerprint

    def held_out(self, data: FederatedData) -> bool:
        """Whether `data` is the run's own, and its split is known to hold for earlier runs too."""
        try:
            if not self.had(data):
                return False
            return self.has_lineage or not (before := self.continued()) or before.held_out(data)
        except CannotTellError:
            return False

    @functools.cached_property
    def trained(self) -> TrainedExamples:
        """The examples that it trained on, with those of the runs that it continues."""
        before = self._unlisted_before()
        return self._listed.joined(before.trained) if before else self._listed

    @property
    def is_confidential(self) -> bool:
        """Whether it, or a run that it continues, must not reveal who took part."""
        if self.is_private or _has_secret_cohorts(self.record):
            return True
        return bool((before := self._unlisted_before()) and before.is_confidential)

    def may_share_data(self, data: FederatedData) -> bool:
        """Whether the model may have seen `data.train` or its clients. In doubt it is True."""
        return self._may_have_seen(data, with_noise_too=True)

    def trained_without_noise_on(self, data: FederatedData) -> bool:
        """As `may_share_data`, for those among this run and the earlier ones that had no noise."""
        return self._may_have_seen(data, with_noise_too=False)

    def is_known_to_share_examples(self, data: FederatedData) -> bool:
        """Whether it read the same source, or trained on what equals a held-out example."""
        try:
            return self._has_source_of(data) or any(
                self.trained.has_equals_in(data, each) for each in _held_out(data).values()
            )
        except CannotTellError:
            return False

    def without_trained(self, data: Data, test_is_unseen: bool = False) -> Data:
        """`data` with no test or validation example that the model trained on, and a note of it."""
        try:
            if self.held_out(data):
                return data
            marks = {name: self.trained.among(data, each) for name, each in _held_out(data).items()}
        except CannotTellError as reason:
            if test_is_unseen:
                return data
            raise ValueError(
                f"The model of {self.folder} may have trained on examples that it would be tested "
                f"on: {reason}. Use that run's own data, or if you know that it trained on none of "
                "them, pass --test_is_unseen (in Python, test_is_unseen=True)."
            ) from None
        for name, is_trained in marks.items():
            if is_trained.any():
                data = self._without(data, name, is_trained)
        return data

    @functools.cached_property
    def _file(self) -> TrainedExamples | None:
        return TrainedExamples.read(self.folder / EXAMPLES)

    @functools.cached_property
    def _listed(self) -> TrainedExamples:
        return self._file or TrainedExamples.of(self.training_data())

    def _unlisted_before(self) -> "EarlierRun | None":
        """The run that it continues, unless its own list has that run's examples too."""
        return None if self._file and self._lineage.get("lists_earlier_runs") else self.continued()

    def _may_have_seen(self, data: FederatedData, with_noise_too: bool) -> bool:
        try:
            if (with_noise_too or not self.is_private) and (
                self._has_source_of(data)
                or self._listed.shares_clients(data)
                or self._listed.has_equals_in(data, data.train)
            ):
                return True
            before = self._unlisted_before()
        except CannotTellError:
            return True
        return before is not None and before._may_have_seen(data, with_noise_too)

    def _without(self, data: Data, split: str, is_trained: np.ndarray) -> Data:
        if is_trained.all():
            fix = {
                "test": "Add examples that it has not seen.",
                "validation": "Train that run with the same --validation_fraction (in Python, "
                "validation_fraction), or hold out no clients in this one.",
            }
            raise ValueError(
                f"The model of {self.folder} trained on all {len(is_trained):,} {split} examples. "
                f"{fix[split]}"
            )
        note = (
            f"Of {len(is_trained):,} {split} examples, {is_trained.sum():,} are left out, since "
            f"the model of {self.folder} trained on them."
        )
        changes: dict[str, Any] = {split: only_rows(getattr(data, split), ~is_trained)}
        fewer = dataclasses.replace(data, notes=(*data.notes, note), **changes)
        source = source_digest(data)
        return with_source(fewer, [source, self.fingerprint], []) if source else fewer

    def _has_source_of(self, data: FederatedData) -> bool:
        source = source_digest(data)
        return bool(source) and source == self.record.get("provenance", {}).get(behaviour.SOURCE)


def earlier_run(continues: str | os.PathLike[str] | None) -> EarlierRun | None:
    if continues is None or isinstance(continues, EarlierRun):
        return continues
    return EarlierRun(continues)


def for_run(
    data: Data, earlier: EarlierRun | None, resumed: Path | None, test_is_unseen: bool = False
) -> Data:
    """`data` without the test examples that `earlier` trained on. A `resumed` run keeps its own."""
    if earlier is None:
        return data
    if resumed and is_resumed_with(resumed, data):
        if not (own := EarlierRun(resumed)).has_lineage:
            _warn_if_tested_on_trained(own, earlier, data)
        return data
    _require_same_meaning(earlier, data)
    fewer = earlier.without_trained(data, test_is_unseen)
    for note in fewer.notes[len(data.notes) :]:
        say(note)
    return fewer


def is_resumed_with(path: Path, data: FederatedData) -> bool:
    """Whether `path` holds a run on just that data."""
    return bool(folder.trained_record(path)) and EarlierRun(path).had(data)


def write(
    path: Path, data: FederatedData, earlier: EarlierRun | None, *, is_private: bool, is_new: bool
) -> None:
    """Records what the run in `path` trains on. Of a private run it lists no example or client."""
    record = json.loads((path / folder.RECORD).read_bytes())
    if not is_new or upgrade.is_earlier(record):
        return
    is_whole = False
    if not (is_private or _has_secret_cohorts(record) or _is_large(data)):
        listed, is_whole = TrainedExamples.of(data), earlier is None
        with contextlib.suppress(CannotTellError):
            if earlier and not earlier.is_confidential:
                listed, is_whole = listed.joined(earlier.trained), True
        listed.write(path / EXAMPLES)
    else:
        (path / EXAMPLES).unlink(missing_ok=True)  # Of a run that failed in its first round.
    seed = data.settings.get("seed")
    before = earlier and {
        "folder": os.path.relpath(earlier.folder.resolve(), path.resolve()),
        "data": earlier.fingerprint,
    }
    lineage = {
        "format": folder.FORMAT,
        "split_seed": None if seed is None else int(seed),
        "clients": client_options(data.settings),
        "is_private": is_private,
        "continues": before,
        "lists_earlier_runs": is_whole,
    }
    durable.write_text(path / LINEAGE, json.dumps(lineage, indent=1))


def _read_lineage(path: Path) -> dict[str, Any]:
    """The content of `lineage.json`, which is empty for a run that an earlier release began."""
    try:
        lineage = json.loads((path / LINEAGE).read_bytes())
        folder.require_known_format(path / LINEAGE, lineage["format"])
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path / LINEAGE} is damaged. Restore it, or delete it.") from error
    return lineage


def _require_same_meaning(earlier: EarlierRun, data: FederatedData) -> None:
    """Refuses data that the model would misread, unless the user's own schema asks for that."""
    schema = Schema.read(earlier.folder)
    hint = f"Read it with schema={str(earlier.folder)!r}"

    def names(columns: Sequence[Column] | None) -> Sequence[str]:
        return input_names(columns) if columns and columns[0].name is not None else ()

    for what, then, now in (
        ("features", names(schema.features), data.feature_names or ()),
        ("targets", names(schema.targets), data.target_names or ()),
        ("classes", schema.classes or (), data.class_names or ()),
    ):
        if sorted(then) == sorted(now) and list(then) != list(now):
            raise ValueError(
                f"The data has the {what} of {earlier.folder} in another order, so the model would "
                f"mix them up. {hint}."
            )
    if not data.has_given_schema and (changed := _changed_meanings(schema, data.schema)):
        raise ValueError(
            f"The data differs from that of {earlier.folder} in its {' and '.join(changed)}, so "
            f"the model would misread it. {hint}, or to give the model another meaning, with a "
            "schema of your own."
        )


def _changed_meanings(then: Schema, now: Schema) -> list[str]:
    """The fields in which two schemas differ, among those that both have."""
    changed = []
    for field in _MEANINGS:
        old, new = getattr(then, field), getattr(now, field)
        if old is None or new is None:
            continue
        if field not in ("features", "targets", "channels"):
            changed += [field] * (old != new)
        elif [(c.name, c.categories) for c in old] != [(c.name, c.categories) for c in new]:
            changed.append(field)
        elif not np.allclose(scaling_of(old), scaling_of(new), 1e-6, 0, equal_nan=True):
            changed.append(f"scaling of the {field}")
    return changed


def _warn_if_tested_on_trained(own: EarlierRun, earlier: EarlierRun, data: FederatedData) -> None:
    with contextlib.suppress(CannotTellError):
        if not earlier.held_out(data) and earlier.trained.among(data, data.test).any():
            warnings.warn(
                f"{own.folder} began with a test set that the model of {earlier.folder} had partly "
                "trained on, so its test figures are too good. tff-fl-evaluate measures it on the "
                "other examples, and --start_afresh trains it with a clean split.",
                stacklevel=1,
            )


def _held_out(data: FederatedData) -> dict[str, Population]:
    splits = {"test": data.test, "validation": data.validation}
    return {name: each for name, each in splits.items() if each is not None}


def _has_secret_cohorts(record: folder.Record) -> bool:
    return bool(record.get("loop", {}).get("secret_cohorts"))


def _is_large(data: FederatedData) -> bool:
    examples = data.train._examples
    return (
        isinstance(examples, MappedExamples) and examples.x.file.array.nbytes > _MOST_MAPPED_BYTES
    )
