"""The Keras model that the flags describe: its source, its size, its weights and its adapters."""

import fnmatch
import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tff_fl

from ..flags.algorithm_flags import Algorithm, parse_keep
from ..flags.builders import needs
from ..flags.options import Flag, Options
from ..flags.user_code import import_function
from . import model_files

TEST_IS_UNSEEN = Flag(
    "test_is_unseen",
    bool,
    False,
    "Vouches that the earlier run trained on no test example, where its folder cannot show it.",
    "a run's model as --initial_weights or --model",
    brief=False,
    recorded=False,
)
WEIGHTS_ARE_PUBLIC = Flag(
    "weights_are_public",
    bool,
    False,
    "Vouches that starting weights which come from no run have seen only public data.",
    "noise, and --initial_weights or a file as --model",
    brief=False,
)
FLAGS = [
    Flag("shrink_model", str, None, "Narrows the model itself, as --keep does.", brief=False),
    Flag("shorten_model", str, None, "Ends the model in an exit after this layer.", brief=False),
    Flag("initial_weights", str, None, "A .keras or .h5 file, or a run's folder.", brief=False),
    Flag(
        "freeze", list, None, "Layers that are not trained or cut, by name or class.", brief=False
    ),
    Flag("adapter_rank", "repeated", None, "Trains adapters. Repeat it for tiers.", brief=False),
    Flag(
        "exit_after",
        "repeated",
        None,
        "A layer after which a tier's model ends in an exit. The whole model is the last tier.",
        needs("exits"),
    ),
    Flag(
        "exit_head",
        str,
        None,
        "An exit's model: separable, a name as for --model, or module:factory. By default linear.",
        "--exit_after or --shorten_model",
        brief=False,
    ),
    TEST_IS_UNSEEN,
    WEIGHTS_ARE_PUBLIC,
]
_COSINE = "--model=cosine"
# The flags of a function of `tff_fl.models`, by the name of the argument that each gives.
OF_BUILT_IN = {
    "recommender": {
        "units": Flag("item_units", int, 64, "The width of an item's row.", _COSINE, minimum=2),
        "scale": Flag("cosine_scale", float, 12.0, "One over the temperature.", _COSINE, False),
    }
}
Factory = Callable[[], Any]


class ModelFlags:
    """Reads the model's flags at once, and makes its factory when TensorFlow has started.

    It must read before the algorithm does, since the adapters' ranks are the default of `--keep`.
    `built_in` maps the names that `--model` takes to functions of `tff_fl.models`.
    """

    def __init__(self, options: Options, built_in: Mapping[str, str]) -> None:
        self._options, self._built_in, self._ranks = options, built_in, _ranks(options)
        if self._ranks:
            options.set_default("keep", _keeps(self._ranks))
        name = options.take("model")
        if name and name not in built_in and ":" not in name and not model_files.is_file_name(name):
            raise ValueError(
                f"--model={name} is unknown. Use {', '.join(built_in)} or package.module:factory, "
                "or give a .keras file."
            )
        own = OF_BUILT_IN.get(built_in.get(name, ""), {})
        self._arguments = {argument: options.take(flag.name) for argument, flag in own.items()}
        text = options.take("shrink_model")
        self._size = None if text is None else parse_keep(text, "shrink_model")
        self._frozen = options.take("freeze") or []
        self._exits = options.take("exit_after") or []
        self._end = options.take("shorten_model")
        if self._end == "" or self._end in self._exits:
            raise ValueError(
                f"--shorten_model={self._end} must name the layer at which the model ends, and "
                "--exit_after only earlier ones."
            )
        self._head = options.take("exit_head") if self._exits or self._end else None
        self._heads = {"separable": "separable_head", **built_in}
        if self._head and self._head not in self._heads and ":" not in self._head:
            raise ValueError(
                f"--exit_head={self._head} is unknown. Use {', '.join(self._heads)} or "
                "package.module:factory."
            )
        self._sources: dict[str, Path] = {}  # The files of given weights, by their flag.

    def find_files(self) -> None:
        """Finds the files of given weights, and refuses other flags that do not suit them."""
        options = self._options
        if model_files.is_file_name(model := options.take("model") or ""):
            self._sources["model"] = model_files.model_file(model)
        if (weights := options.take("initial_weights")) is not None:
            self._sources["initial_weights"] = model_files.weights_file(weights)
        if len(self._ranks) > 1 and options.applied.get("keep") != _keeps(self._ranks):
            raise ValueError(
                "Several --adapter_rank are tiers, which take the place of --keep and need "
                "--algorithm=submodel. Give one rank, or leave out --keep and --algorithm."
            )
        for flag, path in self._sources.items():
            self._require_kept(flag, path)
        if file := model_files.starting_file(options):
            if model_files.run_of(file) or model_files.is_saved_by_a_run(file):
                options.take(TEST_IS_UNSEEN.name)
            if "delta" in options.applied:
                options.take(WEIGHTS_ARE_PUBLIC.name)

    def factory(self, name: str, **shapes: object) -> Factory:
        """Returns what builds the model `name`, narrowed, loaded, frozen and adapted as asked."""
        build = _named_factory(name, self._built_in, **shapes, **self._arguments)
        if self._size is not None:
            build = self._shrunk(build)
        if not (self._sources or self._frozen or self._ranks or self._exits or self._end):
            return build
        from tff_fl._internal import private_api
        from tff_fl.training.record.values import array_digest

        @functools.cache
        def initial_weights() -> list[Any]:
            return model_files.weights_for(self._sources["initial_weights"], build)

        def prepared() -> Any:
            model = build()
            if "initial_weights" in self._sources:
                model.set_weights(initial_weights())
            _freeze(model, self._frozen)
            model = tff_fl.models.add_adapters(model, max(self._ranks)) if self._ranks else model
            model = self._shortened(model) if self._end else model
            return self._with_exits(model) if self._exits else model

        with private_api.fresh_layer_names():
            if self._sources:  # A run is not resumed once the file has other weights.
                given = "initial_weights" in self._sources
                weights = initial_weights() if given else build().get_weights()
                self._options.settle(f"{list(self._sources)[-1]} (digest)", array_digest(weights))
            _show_size(prepared())
        return prepared

    def require_kept_by(self, algorithm: Algorithm) -> None:
        """Refuses exits, or given weights, for an algorithm that has no use for them."""
        if self._exits and not algorithm.builder.takes("exits"):
            raise ValueError(f"--exit_after needs {needs('exits')}.")
        if self._sources and not self._ranks and algorithm.forms_ensemble:
            raise ValueError(
                f"--selection={self._options.applied['selection']} would discard most of the "
                f"weights of --{next(iter(self._sources))}. Use another selection, or add "
                "--adapter_rank."
            )

    def require_scaled(self, data: Any) -> None:
        """Refuses unscaled data for given weights that were trained on standardised inputs."""
        file = model_files.starting_file(self._options)
        if file and data.scaling is None and model_files.has_scaling(file):
            raise ValueError(
                f"{file} was trained on standardised inputs. Pass --scale_channels for images, or "
                "leave out --noscale_features."
            )

    def _exit_head(self) -> Callable[[tuple[int, ...], int], Any] | None:
        def head(input_shape: tuple[int, ...], num_classes: int) -> Any:
            shapes = {"input_shape": input_shape, "num_classes": num_classes}
            return _named_factory(str(self._head), self._heads, **shapes)()

        return head if self._head else None

    def _shortened(self, model: Any) -> Any:
        from tff_fl.slicing.recipes import frozen_layers

        try:
            model = tff_fl.models.shorten(model, self._end, self._exit_head())
        except ValueError as error:
            raise ValueError(f"--shorten_model={self._end} cannot be done. {error}") from error
        if self._frozen and not any(layer.weights for layer in frozen_layers(model)):
            raise ValueError(
                f"--freeze names only layers that --shorten_model={self._end} cuts off. Name "
                "earlier ones, or leave out --freeze."
            )
        return model

    def _with_exits(self, model: Any) -> Any:
        from tff_fl.slicing.exits import exit_names

        model = tff_fl.models.add_exits(model, self._exits, self._exit_head())
        if len(names := exit_names(model)) != len(self._exits) + 1:
            raise ValueError(
                f"The model has the exits {', '.join(names)}. Give --exit_after for each but the "
                "last."
            )
        return model

    def _shrunk(self, build: Factory) -> Factory:
        from tff_fl._internal import private_api

        # The copy keeps these names, which must not depend on a sweep's earlier runs.
        with private_api.fresh_layer_names():
            model = build()
        if given := next(filter(_has_given_weights, private_api.all_layers(model)), None):
            raise ValueError(
                f"--shrink_model draws new weights, and would lose those of '{given.name}', which "
                "are frozen, adapted or given as an array. Have your factory build the small model."
            )
        try:
            return tff_fl.plan_submodel(model, self._size).submodel
        except ValueError as error:
            text = self._options.take("shrink_model")
            raise ValueError(f"--shrink_model={text} is read like keep: {error}") from error

    def _require_kept(self, flag: str, path: Path) -> None:
        """Refuses what would change the given weights before the first round."""
        applied = self._options.applied
        folder = applied.get("output_dir")
        if folder and Path(folder).expanduser().resolve() == path.resolve().parent:
            raise ValueError(f"--{flag} lies in --output_dir. Give the new run another folder.")
        if flag == "model" and "shrink_model" in applied:
            raise ValueError("--shrink_model would lose the weights of --model. Leave it out.")


def _named_factory(name: str, built_in: Mapping[str, str], **shapes: Any) -> Factory:
    """Returns what builds `--model`. A factory gets those of `shapes` that it asks for."""
    import tensorflow as tf

    from tff_fl import keras_3

    if name in built_in:
        factory = getattr(tff_fl.models, built_in[name])
    elif model_files.is_file_name(name):
        factory = model_files.factory_of(model_files.model_file(name))
    else:
        factory = import_function("model", name)
    parameters = inspect.signature(factory).parameters
    required = [
        parameter.name
        for parameter in parameters.values()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    if set(required) <= shapes.keys():
        arguments = {key: value for key, value in shapes.items() if key in parameters}
    elif len(required) == len(shapes):
        arguments = dict(zip(required, shapes.values(), strict=True))
    else:
        raise TypeError(
            f"--model={name} asks for ({', '.join(required)}). Let it take "
            f"({', '.join(shapes)}), or nothing."
        )

    def build() -> tf.keras.Model:
        with keras_3.mix_ups_explained():
            model = factory(**arguments)
        if not keras_3.is_model(model):
            raise TypeError(
                f"--model={name} returned a {type(model).__name__}. Return a Keras model."
            )
        if getattr(model, "optimizer", None) is not None:
            raise ValueError(
                f"--model={name} returned a compiled model. Remove compile(), or pass "
                "compile=False to load_model: the flags choose the optimizers."
            )
        model = keras_3.converted(model, tf.TensorSpec([None, *shapes["input_shape"]]))
        if not model.built:
            model(tf.keras.Input(shapes["input_shape"]))
        return model

    return build


def _ranks(options: Options) -> list[int]:
    texts = options.take("adapter_rank") or []
    if wrong := [text for text in texts if not text.isdecimal() or not int(text)]:
        raise ValueError(
            f"--adapter_rank={wrong[0]} is not a whole number from 1. For tiers, repeat the flag."
        )
    return list(map(int, texts))


def _keeps(ranks: Sequence[int]) -> list[str]:
    if len(set(ranks)) == 1:
        return ["1.0"] * len(ranks)
    return [f"adapter_rank={rank}" for rank in ranks]


def _freeze(model: Any, names: Sequence[str]) -> None:
    from tff_fl.slicing.recipes import with_sublayers

    layers = [layer for layer in with_sublayers(model)[1:] if layer.built and layer.weights]
    for name in names:
        named = [x for x in layers if fnmatch.filter([x.name, type(x).__name__], name.strip())]
        if not named:
            raise ValueError(
                f"--freeze names {name!r}, which is no layer with weights. Use a class name, or "
                f"one of {', '.join(layer.name for layer in layers)}. * stands for any text."
            )
        for layer in named:
            layer.trainable = False


def _show_size(model: Any) -> None:
    trained = sum(weight.shape.num_elements() for weight in model.trainable_weights)
    if not trained:
        raise ValueError(
            "Every layer is frozen, so nothing would be trained. Freeze fewer, or add "
            "--adapter_rank."
        )
    print(f"Model: {trained:,} of {model.count_params():,} weights are trained.", file=sys.stderr)


def _has_given_weights(layer: Any) -> bool:
    import tensorflow as tf

    constants = (x for x in vars(layer).values() if isinstance(x, tf.keras.initializers.Constant))
    learns_nothing = bool(layer.weights) and not layer.trainable_weights
    plain_norm = isinstance(layer, tf.keras.layers.BatchNormalization) and layer.trainable
    return (learns_nothing and not plain_norm) or any(np.ndim(each.value) for each in constants)
