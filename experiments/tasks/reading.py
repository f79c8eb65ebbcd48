"""Reads a training binary's data, as the run that it resumes or starts from has read its own."""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tff_fl

from ..flags.data_flags import absolute_source
from ..flags.options import Options, as_written
from . import model_files

if TYPE_CHECKING:
    from tff_fl.data import FederatedData, Schema

    from .saved_run import SavedRun


class Reading:
    """Reads the data for a run, which may resume an old one or start from another's model.

    `load` is a reader of `tff_fl.data`, and `given` are the reader's flags that the user gave.

    Attributes:
      earlier: The run that holds the file of `--initial_weights` or `--model`, if any.
    """

    def __init__(
        self, options: Options, binary: str, load: Callable[..., Any], given: Mapping[str, Any]
    ) -> None:
        from .saved_run import SavedRun

        self._options, self._binary, self._load, self._given = options, binary, load, dict(given)
        self._source, self._seed = options.take("data"), options.take("seed")
        self._weights = model_files.starting_file(options)
        run = self._weights and model_files.run_of(self._weights)
        self.earlier: SavedRun | None = SavedRun(run) if run else None

    def today(self, **changes: Any) -> "FederatedData":
        """Reads by today's rules, and leaves out of the test what the earlier run trained on."""
        from tff_fl.training.output.results import LAST_HEALTHY
        from tff_fl.training.record import lineage

        options = {"private": "delta" in self._options.applied} | self._given | changes
        if (earlier := self.earlier) is None:
            if self._weights:
                self._require_vouched(self._weights, options["private"])
            return self._load(self._source, seed=self._seed, **options)
        if self._weights and self._weights.name != LAST_HEALTHY:
            earlier.require_finished()
        data = self._split_like(earlier, options)
        is_vouched = bool(self._options.applied.get("test_is_unseen"))
        if (folder := self._output_dir()) and lineage.is_resumed_with(folder, data):
            return data
        return earlier.without_trained(data, is_vouched)

    def as_earlier_release(self) -> "FederatedData | None":
        """Reads as a release without schemas did, if the command may resume one of its runs."""
        if self._options.applied.get("start_afresh") or "schema" in self._given:
            return None
        options = self._given | {"seed": self._seed}
        options["schema"] = tff_fl.data.Schema(earlier_rules=True)
        if folder := self._output_dir():
            return self._load(self._source, **options) if is_of_earlier_release(folder) else None
        in_default_folders = Path("runs").glob(f"{self._binary}-*/run.flags")
        if not any(map(self._may_be_this_command, in_default_folders)):
            return None
        try:
            return self._load(self._source, **options)
        except ValueError:  # So no such run was ever made.
            return None

    def _require_vouched(self, file: Path, is_private: bool) -> None:
        """Refuses a new run from a file of unknown origin, unless flags vouch for it."""
        from tff_fl.training import privacy
        from tff_fl.training.output import folder

        if (resumed := self._output_dir()) and folder.readable_record(resumed):
            return
        applied = self._options.applied
        is_explained = "schema" in self._given and applied.get("test_is_unseen")
        if model_files.is_saved_by_a_run(file) and not is_explained:
            raise ValueError(
                f"A run saved {file}, and only that run's folder says what its inputs and outputs "
                "mean and what it trained on. Give the file in that folder. Or pass that run's "
                "schema.json as --schema, and --test_is_unseen if you know that it trained on no "
                "test example."
            )
        if is_private and not applied.get("weights_are_public"):
            raise privacy.refusal_of_unknown_weights(f"the weights of {file}")

    def _split_like(self, earlier: "SavedRun", options: Mapping[str, Any]) -> "FederatedData":
        """Reads with the earlier run's seed where this run's would test on trained examples."""
        seed = self._seed if earlier.split_seed is None else earlier.split_seed
        if options["private"]:  # No client's data may decide how the others are split.
            seed = seed if earlier.is_private else self._seed
        elif seed != self._seed:
            data = self._through(earlier, self._seed, options)
            if not earlier.is_known_to_share_examples(data):
                return data
            del data
        if seed != self._seed:
            note = f"The data is split and dealt with the seed {seed}, as in {earlier.folder}."
            print(note, file=sys.stderr)
        return self._through(earlier, seed, options)

    def _through(
        self, earlier: "SavedRun", seed: int, options: Mapping[str, Any]
    ) -> "FederatedData":
        if "schema" in options:
            return self._load(self._source, seed=seed, **options)
        schema = _declared_public(earlier) if options["private"] else earlier.schema
        try:
            return self._load(self._source, seed=seed, schema=schema, **options)
        except ValueError as error:
            raise ValueError(
                f"{error} The data is read as {earlier.folder} read its own. To give the model's "
                "inputs or outputs another meaning, write one with --write_schema=FILE and pass "
                "--schema=FILE."
            ) from error

    def _output_dir(self) -> Path | None:
        if not self._options.given("output_dir") or self._options.applied.get("start_afresh"):
            return None
        return Path(self._options.take("output_dir")).expanduser()

    def _may_be_this_command(self, flag_file: Path) -> bool:
        stored = as_written(flag_file.read_text("utf-8", "replace")).get("data")
        same_data = stored == (self._source and absolute_source(self._source))
        return same_data and is_of_earlier_release(flag_file.parent)


def is_of_earlier_release(path: Path) -> bool:
    """Whether the folder holds a run that a release without schemas began."""
    from tff_fl.training.output import folder
    from tff_fl.training.record import upgrade

    try:
        return upgrade.is_earlier(folder.trained_record(path))
    except OSError:  # The run itself says what is wrong with its folder.
        return False


def _declared_public(earlier: "SavedRun") -> "Schema":
    """Returns the earlier run's schema, marked as public unless it ties these clients together.

    It does so only if it was measured on those very clients. A run without noise on them is refused
    as a start, and only an earlier release's private run has measured anything.
    """
    is_tied = earlier.is_private and is_of_earlier_release(earlier.folder)
    return earlier.schema if is_tied else dataclasses.replace(earlier.schema, public=True)
