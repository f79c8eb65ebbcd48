"""The flags that say how images and tables are read, and dealt to clients."""

from pathlib import Path

from tff_fl._internal.choices import PARTITIONS, TASKS, is_built_in_data

from .options import Flag

SCHEMA = Flag("schema", str, None, "How to read the data: a schema's file, or a run's folder.")
DRAFT = Flag("write_schema", str, None, "Only drafts such a file.", brief=False, recorded=False)
SOURCE_FLAGS = [
    Flag("client_column", str, None, "A table's column of client names."),
    Flag("label_column", str, None, "A table's column of labels."),
    Flag("feature_columns", list, None, "By default the images, or all others.", brief=False),
    Flag("split_column", str, None, "The column that marks the test rows.", brief=False),
    Flag("test_value", str, None, "Its cell in a test row, unless train or test.", brief=False),
    Flag("labels_are_classes", bool, False, "Even if they look like a quantity.", brief=False),
    Flag("decimal", (".", ","), None, "Where a table leaves its decimal mark open.", brief=False),
    Flag("infinite_as_missing", bool, False, "Reads a table's inf as a gap.", brief=False),
    Flag("encoding", str, None, "A CSV's, such as cp1252. By default UTF-8.", brief=False),
    Flag("image_size", int, None, "Resizes encoded images to a square.", brief=False, minimum=1),
    Flag("class_level", ("inner", "outer"), None, "Which folders are the classes.", brief=False),
    Flag("keep_repeats", bool, False, "Takes equal examples for no copies.", brief=False),
]
READER_FLAGS = [
    Flag("partition", PARTITIONS, None, "Natural if there is one."),
    Flag("num_clients", int, None, "Unless natural. By default 20, or 100 for large data."),
    Flag("validation_fraction", float, 0.0, "The share of training clients to hold out."),
    *SOURCE_FLAGS[:3],
    SCHEMA,
    Flag("task", TASKS, "classification", "For a table or an .npz."),
    Flag("label_columns", list, None, "Several, for those other tasks.", brief=False),
    Flag("scale_targets", bool, True, "--noscale_targets leaves a regression's.", brief=False),
    Flag("scale_features", bool, True, "--noscale_features leaves them as they are.", brief=False),
    *SOURCE_FLAGS[3:],
    Flag("only_digits", bool, False, "Keeps classes 0 to 9.", brief=False),
    Flag("background", int, 0, "The value of blank pixels: 0 or 1.", brief=False),
    Flag("scale_channels", bool, False, "Standardises each colour of images.", brief=False),
    Flag("scale_pixels", bool, True, "--noscale_pixels gives 0 to 255.", brief=False),
    Flag("test_only_classes", bool, False, "Allows classes that training lacks.", brief=False),
    Flag("dirichlet_alpha", float, 0.5, "The lower, the more skewed.", brief=False),
    Flag("test_clients", int, None, "Tests on only so many clients, for speed.", brief=False),
    Flag("test_by_client", bool, False, "Deals the test set too, unless natural.", brief=False),
]


def absolute_source(source: str) -> str:
    """Spells `--data` so that it means the same from any folder, as run.flags has it."""
    return source if is_built_in_data(source) else str(Path(source).expanduser().absolute())
