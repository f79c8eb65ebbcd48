"""Reads the Keras files that `--model` and `--initial_weights` name."""

import contextlib
import json
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tff_fl._internal.choices import FOR_KERAS_3, SAVED_BY_A_RUN, SAVED_FOR_KERAS_3, WRAPPER

from ..flags.options import Options
from . import keras_releases

_OF_COMPILE = {"optimizer", "metrics"}
_UNREADABLE = (AttributeError, ImportError, KeyError, OSError, TypeError, ValueError)


def is_file_name(model: str) -> bool:
    return model.endswith(".keras")


def model_file(name: str) -> Path:
    return _checked("model", Path(name).expanduser())


def weights_file(name: str) -> Path:
    path = Path(name).expanduser()
    if name and path.is_dir():
        if not (path / "model.keras").exists():
            raise FileNotFoundError(
                f"--initial_weights={name} has no model.keras. Give the folder of a finished run."
            )
        # Where a run has both, only the server's model has the whole width of its --model.
        path /= "model_server.keras" if (path / "model_server.keras").exists() else "model.keras"
    if path.suffix not in (".keras", ".h5"):
        raise ValueError(
            f"--initial_weights={name} is no .keras file, .h5 file or folder of a run. Give one."
        )
    return _checked("initial_weights", path)


def starting_file(options: Options) -> Path | None:
    """The file whose weights a run starts from."""
    if (weights := options.applied.get("initial_weights")) is not None:
        return weights_file(weights)
    model = options.applied.get("model") or ""
    return model_file(model) if is_file_name(model) else None


def run_of(path: Path) -> Path | None:
    """The run's folder that `path` is, or that holds the file `path`."""
    folder = path if path.is_dir() else path.resolve().parent if path.is_symlink() else path.parent
    record = folder / "run.json"
    return folder if record.is_file() and b"tff_fl_format" in record.read_bytes() else None


def is_saved_by_a_run(path: Path) -> bool:
    """Whether a run saved the file. An earlier release's shows that only by its scaling."""
    with contextlib.suppress(zipfile.BadZipFile, *_UNREADABLE):
        return _mark_of(path) == SAVED_BY_A_RUN or _name_in(path) == WRAPPER
    return False


def has_scaling(path: Path) -> bool:
    """Whether a run saved it with the scaling of its inputs before it."""
    with contextlib.suppress(*_UNREADABLE):  # Loading it says what is wrong.
        if path.suffix == ".keras" and _name_in(path) == WRAPPER:
            return any(x["config"]["name"] == "scale_features" for x in _config_in(path)["layers"])
    return False


def factory_of(path: Path) -> Callable[[], Any]:
    """Gives a new model from the file at each call. A file of Keras 3 is read only once."""
    if (source := _keras_3_model(path)) is None:
        return lambda: load_model(path)
    from tff_fl.keras_3 import models

    return lambda: unwrapped(models.forget_source(models.converted(source)))


def load_model(path: Path) -> Any:
    try:
        model = _keras_2_model(path, {}, safe_mode=True)
    except _UNREADABLE as error:
        raise ValueError(
            f"--model={path} cannot be loaded in the safe mode of Keras 2. For Lambda or custom "
            "layers, build the model in a module:factory, and give the file as --initial_weights. "
            f"Keras said: {_reason(error)}"
        ) from error
    return unwrapped(model)


def load_saved(path: Path, classes: dict[str, type], safe_mode: bool) -> Any:
    """Loads a run's model, with its data's scaling around it."""
    from tff_fl import keras_3

    if not zipfile.is_zipfile(path):  # Keras would read it with its old loader.
        raise ValueError(f"{path} is damaged. Delete it, and the run's command writes it anew.")
    if (source := _keras_3_model(path)) is not None:
        return keras_3.converted(source)
    try:
        return _keras_2_model(path, classes, safe_mode)
    except _UNREADABLE as error:
        raise ValueError(
            f"{path} cannot be loaded. For Lambda layers, pass --nosafe_mode. Custom layers must "
            f"be in the module of the run's --model. Keras said: {_reason(error)}"
        ) from error


def unwrapped(model: Any) -> Any:
    """Takes off the scaling that a run put around its model, which the reader applies."""
    if model.name != WRAPPER:
        return model
    return next(layer for layer in model.layers if hasattr(layer, "layers"))


def weights_for(path: Path, build: Callable[[], Any]) -> list[Any]:
    """Reads the file's weights for the models that `build` makes."""
    from tff_fl.keras_3 import models
    from tff_fl.models.recommendation import untied

    with models.sources_noted() as sources:
        model = build()
    if is_saved_by_a_run(path) and (plain := untied(model)) is not model:
        weights_in(path, plain)  # The two share all weights but the copy of the table.
        return model.get_weights()
    is_its_copy = len(sources) == 1 and models.source_weights(model)
    return weights_in(path, model, sources[0] if is_its_copy else None)


def weights_in(path: Path, model: Any, source: Any = None) -> list[Any]:
    """Loads them into `model`, and lists them. Nothing that the file describes is built.

    `source` is the Keras 3 model that `model` is a copy of. A file of Keras 3 follows its layout.
    """
    import tensorflow as tf

    from tff_fl import keras_3
    from tff_fl.training.output.keras_files import weights

    misfit = f"--initial_weights={path} does not fit --model. Give the weights of the same layers."
    try:
        is_wrapped = path.suffix == ".keras" and _name_in(path) == WRAPPER
        if source is not None and not is_wrapped and _is_of_keras_3(path):
            source.load_weights(path)
            model.set_weights(keras_3.converted(source).get_weights())
        else:
            whole = tf.keras.Sequential([model]) if is_wrapped else model
            with _readable(path) as file:
                if not weights.read(whole, file):
                    whole.load_weights(str(file))
        stored = _count_in(path)
    except _UNREADABLE as error:
        raise ValueError(f"{misfit} Keras said: {_reason(error)}") from error
    # Keras passes over the file's further layers without a word.
    if stored > len(model.weights):
        raise ValueError(f"{misfit} It has {stored} arrays, and the model {len(model.weights)}.")
    return model.get_weights()


def _keras_2_model(path: Path, classes: dict[str, type], safe_mode: bool) -> Any:
    import tensorflow as tf

    with keras_releases.readable_model(path) as file:
        return tf.keras.models.load_model(file, classes, compile=False, safe_mode=safe_mode)


def _keras_3_model(path: Path) -> Any:
    """Loads a file that Keras 3 saved, and returns None for any other."""
    from tff_fl.keras_3 import files

    version = "2"
    with contextlib.suppress(*_UNREADABLE):  # Loading it says what is wrong.
        version = keras_releases.version_of(path)
    return files.load(path, version) if version.startswith("3.") else None


def _is_of_keras_3(path: Path) -> bool:
    import h5py

    with _opened(path) as file, h5py.File(file) as weights:
        return "vars" in weights and keras_releases.is_of_keras_3(weights)


def _readable(path: Path) -> contextlib.AbstractContextManager[Path]:
    """Yields the weights as this Keras reads them. Every Keras writes the old .h5 alike."""
    is_old = not path.name.endswith((".keras", ".weights.h5"))
    return contextlib.nullcontext(path) if is_old else keras_releases.readable_weights(path)


def _checked(flag: str, path: Path) -> Path:
    if not path.is_file():
        raise FileNotFoundError(f"--{flag}={path} does not exist. Give the path of a file.")
    # Keras would read any other with its old loader, which has no safe mode.
    if path.suffix == ".keras" and not zipfile.is_zipfile(path):
        raise ValueError(
            f"--{flag}={path} is damaged, or not in the .keras format. Save it again, with "
            'model.save("name.keras").'
        )
    if path.suffix == ".keras" and _mark_of(path) == SAVED_FOR_KERAS_3:
        # Its layers are in one flat graph, from which the run's scaling cannot be taken off.
        raise ValueError(
            f"--{flag}={path} is the copy that a run wrote for Keras 3. Give the same model as "
            f"{path.name.removeprefix(FOR_KERAS_3)}, from the run's folder."
        )
    return path


def _mark_of(path: Path) -> bytes:
    with zipfile.ZipFile(path) as archive:
        return archive.comment


def _name_in(path: Path) -> str | None:
    return _config_in(path).get("name")


def _config_in(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("config.json"))["config"]


def _count_in(path: Path) -> int:
    """Counts the arrays of a file's layers, or gives 0 for an old .h5, which Keras checks."""
    import h5py

    names: list[str] = []
    with _opened(path) as file, h5py.File(file) as weights:
        weights.visit(names.append)
    paths = (name.split("/") for name in names)
    return sum(parts[-2:-1] == ["vars"] and _OF_COMPILE.isdisjoint(parts) for parts in paths)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if path.suffix != ".keras":
        yield path
        return
    with zipfile.ZipFile(path) as archive, archive.open("model.weights.h5") as file:
        yield file


def _reason(error: Exception) -> str:
    """Returns the cause at the end of Keras's message, which may quote whole configs."""
    return str(error).rpartition("Exception encountered: ")[2].strip()[:300]
