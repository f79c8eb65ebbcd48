"""`load_interactions`: from a table of users and items to clients."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from tff_fl._internal.checks import refuse_given, whole_number
from tff_fl.data.clients.names import POOLED
from tff_fl.data.clients.streams import Draw, stream
from tff_fl.data.interactions.interaction_data import TASK, InteractionData, deal_interactions
from tff_fl.data.interactions.interaction_table import read_interactions
from tff_fl.data.options import Options
from tff_fl.data.schemas.schema import Schema
from tff_fl.data.series.series_files import SeriesFile, read_files
from tff_fl.data.tables.table import Table

_HISTORY, _MOST_HISTORY = 32, 10_000
_USERS, _TASTES, _ITEMS_A_TASTE = 400, 20, 50


def load_interactions(
    source: str | os.PathLike[str] | pd.DataFrame | None = None,
    *,
    schema: Schema | str | os.PathLike[str] | None = None,
    private: bool = False,
    client_column: str | None = None,
    item_column: str | None = None,
    time_columns: Sequence[str] | None = None,
    split_column: str | None = None,
    test_value: object = None,
    history: int | None = None,
    max_items: int | None = None,
    validation_fraction: float = 0.0,
    decimal: str | None = None,
    date_format: str | None = None,
    encoding: str | None = None,
    seed: int = 0,
) -> InteractionData:
    """Reads a table with a row for each item that a user chose. See docs/recommend.md.

    Unless the source has a split, a fifth of each user's items is for testing: the latest if the
    table has times, and otherwise a random one.

    Args:
      source: A CSV or Parquet file, a folder of them, a frame, or None for synthetic data.
      schema: How to read it: a `Schema`, its file, or a run's folder. By default the data decides.
      private: Reads so that no client's data changes how another's is read, or else refuses.
      client_column: That of the users. By default "user", "user_id", "client" or "client_id", or
        else each file of a folder is a user.
      item_column: By default "item" or "item_id".
      time_columns: One column, several that form a timestamp, or `[]` for none. By default they
        are found by their names or their dates.
      split_column: The column that marks the test rows, or "" for none. By default one that only
        says train or test, or is named like `is_test`.
      test_value: The cell of a test row in that column, where it does not say train or test.
      history: How many of a user's items the model sees at once. By default the schema's, or 32.
      max_items: Keeps only so many items, those that most training clients have.
      validation_fraction: The share of the training clients to hold out.
      decimal: The decimal mark of the times, "." or ",", where the numbers leave that open.
      date_format: A `strptime` format, where the dates leave it open.
      encoding: That of the files, such as "cp1252". By default UTF-8.
      seed: Decides the validation clients, and the order of items whose times are equal or absent.
    """
    options = Options.of(locals(), "source", "item_column", "history", "max_items")
    schema = options.schema
    shape = schema.input_shape or (_HISTORY,)
    if schema.task not in (None, TASK) or schema.classes or schema.features or len(shape) > 1:
        raise ValueError("The schema is not one of users and items; give that of a recommender.")
    history = whole_number("history", shape[0] if history is None else history, minimum=1)
    if history > _MOST_HISTORY:
        raise ValueError(f"history is {history}; use at most {_MOST_HISTORY:,} items.")
    if max_items is not None:
        max_items = whole_number("max_items", max_items, minimum=2)
    found = read_interactions(*_read(source, item_column, options), item_column, options)
    found.settings |= {"history": history, "validation_fraction": validation_fraction, "seed": seed}
    found.settings |= {"max_items": max_items} if max_items else {}
    return deal_interactions(found, history, max_items, options)


def _read(
    source: str | os.PathLike[str] | pd.DataFrame | None, item_column: str | None, options: Options
) -> tuple[str, list[SeriesFile]]:
    """Reads the source's rows, and returns them after the name that messages give it."""
    if source is None or isinstance(source, pd.DataFrame):
        refuse_given("data that is no file", encoding=options.encoding)
        if source is None:
            table = Table.of_frame(_synthetic_interactions(), "The synthetic data")
        else:
            table = Table.of_frame(source)
        return table.origin, [SeriesFile(POOLED, table)]
    named = [options.client_column, item_column, *(options.time_columns or ())]
    return str(source), read_files(Path(source).expanduser(), list(filter(None, named)), options)


def _synthetic_interactions() -> pd.DataFrame:
    """Generates users who mostly choose the items of one taste, and the popular ones more often."""
    generator = stream(0, Draw.GENERATED_INTERACTIONS)
    tastes, ranks = np.divmod(np.arange(_TASTES * _ITEMS_A_TASTE), _ITEMS_A_TASTE)
    rows = []
    for user in range(_USERS):
        liking = np.where(tastes == user % _TASTES, 1, 0.01) / (ranks + 3)
        # The largest of these are a draw without replacement, in proportion to the liking.
        chosen = np.argsort(-np.log(liking) - generator.gumbel(size=len(liking)))
        chosen = generator.permutation(chosen[: generator.integers(8, 30)])
        rows += [(f"user_{user:03}", f"item_{item:03}") for item in chosen]
    return pd.DataFrame(rows, columns=["user", "item"])
