"""Finds the tables of a Keras model whose rows go by key, and the tokens that reach them."""

import dataclasses
import itertools
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tff_fl.slicing.names import stable_names
from tff_fl.slicing.rebuild import rebuild
from tff_fl.slicing.recipes import (
    Layer,
    ModelRecipe,
    Recipe,
    Step,
    Wire,
    has_graph,
    keras_class_name,
    snapshot,
    with_sublayers,
)

_layers = tf.keras.layers
_SIDES = ("inputs", "outputs")


@dataclasses.dataclass(frozen=True)
class Table:
    """The weights that have a row for each token or class.

    Attributes:
      name: As the user gave it.
      rows: How many tokens or classes there are.
      axes: For each of those weights, by its place in `get_weights()`, the axis along the rows.
      reader: The Embedding, or the Dense layer over a bag of words, if tokens come in.
      outputs: The model's outputs whose last axis lies along the rows, by number.
      output_layers: The names of the layers that make them.
    """

    name: str
    rows: int
    axes: dict[int, int]
    reader: Layer | None = None
    outputs: Sequence[int] = ()
    output_layers: Sequence[str] = ()
    _tokens: ModelRecipe | None = None

    @property
    def is_embedding(self) -> bool:
        return isinstance(self.reader, _layers.Embedding)

    def token_model(self) -> tf.keras.Model | None:
        """A fresh model without weights, from the model's inputs to all that `reader` is given."""
        return self._tokens and rebuild(self._tokens, {})[self._tokens]


class _Call(NamedTuple):
    """A layer's call in the graph with its nested models opened. Numbers stand for tensors."""

    step: Step
    inputs: list[int]
    outputs: list[int]

    @property
    def layer(self) -> Layer:
        source = self.step.recipe.source
        return source.layer if type(source) is _layers.TimeDistributed else source


class Tables:
    """An eager model's graph, in which `find` looks up a table by its layer's name."""

    def __init__(self, model: tf.keras.Model) -> None:
        # A user's layer with weights is never copied, so it need not have a config.
        self._own = [x for x in with_sublayers(model)[1:] if _is_users(x) and x.built and x.weights]
        self._recipe = snapshot(model, uncopied=self._own)
        self._names = stable_names(model)
        self._places = {id(weight): at for at, weight in enumerate(model.weights)}
        self._calls: list[_Call] = []
        self._numbers, self._loss_terms = itertools.count(), list[int]()
        inputs = [next(self._numbers) for _ in _wires(self._recipe.inputs)]
        self._outputs = self._open(self._recipe, inputs)
        self._makers = {number: call for call in self._calls for number in call.outputs}

    def find(self, name: str, fewest_keys: int) -> Table:
        """`fewest_keys` tells which side of a lone Dense layer is meant, if only one is larger."""
        named = {
            self._names[id(layer)]: call
            for call in self._calls
            for layer in (call.step.recipe.source, call.layer)
            if type(call.layer) is _layers.Dense
            or type(call.step.recipe.source) is _layers.Embedding
        }
        stem, _, side = name.partition(":") if isinstance(name, str) else (name, "", "")
        for outer in self._own if not any(stem == each for each in named) else ():
            if stem in (self._names.get(id(layer)) for layer in with_sublayers(outer)[1:]):
                raise ValueError(
                    f"The layer {stem!r} lies inside {outer.name!r}, whose code hides what reaches "
                    "it. Call it in the model's own graph, and pass its output to that layer."
                )
        if not isinstance(stem, str) or stem not in named or side not in ("", *_SIDES):
            raise ValueError(
                f"The keyed layer is {name!r}; give the name of a tf.keras.layers.Embedding or "
                f"Dense, and not of a subclass. The model has {list(named) or 'none'}."
            )
        call = named[stem]
        if type(call.layer) is _layers.Embedding:
            return self._of_embedding(name, call)
        if self._holders(call.layer.kernel) != [call.layer]:
            raise ValueError(
                f"Another layer shares the kernel of {stem!r}. To tie an output layer, have it "
                "hold the Embedding, and name that."
            )
        sizes = dict(zip(_SIDES, call.layer.kernel.shape, strict=True))
        possible = ["inputs"] * self._reads_data(call) + ["outputs"] * bool(self._ends(call.layer))
        if not possible or side not in ("", *possible):
            raise ValueError(
                f"The layer {name!r} can have no keys: they are for a Dense layer that reads the "
                "data, or whose units are the model's output after nothing but an activation or a "
                "factor. Cut a hidden layer with keep."
            )
        sides = [side] if side else [each for each in possible if sizes[each] > fewest_keys]
        if len(sides) > 1:
            raise ValueError(
                f"The layer {name!r} both reads the data and gives the output. Say which side has "
                f"the keys, as '{name}:inputs' or '{name}:outputs'."
            )
        kernel = self._places[id(call.layer.kernel)]
        if [*sides, *possible][0] == "inputs":
            tokens = _up_to(self._recipe, call.step.recipe)
            return Table(name, sizes["inputs"], {kernel: 0}, call.layer, _tokens=tokens)
        axes = {kernel: 1} | {
            self._places[id(w)]: 0 for w in call.layer.weights if w.shape.rank == 1
        }
        return Table(name, sizes["outputs"], axes, None, self._ends(call.layer), [stem])

    def _of_embedding(self, name: str, call: _Call) -> Table:
        embedding, rows = call.layer, int(call.layer.input_dim)
        axes, outputs = {self._places[id(embedding.embeddings)]: 0}, []
        tied = [layer for layer in self._holders(embedding.embeddings) if layer is not embedding]
        for layer in tied:
            if not self._ends(layer):
                raise ValueError(
                    f"Layer {layer.name!r} shares the table of {name!r} and is no output layer, so "
                    "a client would need every row. Give that layer weights of its own."
                )
            if any(
                map(self._is_data, (n for c in self._calls if c.layer is layer for n in c.inputs))
            ):
                raise ValueError(
                    f"The tied layer {layer.name!r} also reads the data, whose ids are not the "
                    "places of a client's rows. Give it only the outputs of hidden layers."
                )
            outputs += self._ends(layer)
            axes |= {self._places[id(w)]: 0 for w in layer.weights if w.shape == (rows,)}
        names = [self._names[id(layer)] for layer in tied]
        tokens = _up_to(self._recipe, call.step.recipe)
        return Table(name, rows, axes, embedding, outputs, names, tokens)

    def _open(self, model: ModelRecipe, inputs: list[int]) -> list[int]:
        """Notes the model's calls, and returns its outputs."""
        number_of = dict(zip(_wires(model.inputs), inputs, strict=False))
        for step in model.steps:
            given = [number_of[wire] for wire in _wires((step.args, step.kwargs))]
            if isinstance(step.recipe, ModelRecipe):
                made = self._open(step.recipe, given)
            else:
                made = [next(self._numbers) for _ in step.outputs]
                self._calls.append(_Call(step, given, made))
            number_of |= zip(step.outputs, made, strict=True)
        self._loss_terms += [number_of[wire] for wire in model.losses]
        return [number_of[wire] for wire in _wires(model.outputs)]

    def _holders(self, weight: tf.Variable) -> list[Layer]:
        layers = dict.fromkeys(call.layer for call in self._calls)
        return [layer for layer in layers if any(each is weight for each in layer.weights)]

    def _reads_data(self, call: _Call) -> bool:
        return all(map(self._is_data, call.inputs))

    def _is_data(self, number: int) -> bool:
        """Whether a tensor has passed through no weights."""
        maker = self._makers.get(number)
        return maker is None or (not maker.layer.weights and self._reads_data(maker))

    def _ends(self, layer: Layer) -> list[int]:
        """The outputs that are this layer's, class by class. Empty if anything else reads it."""
        made = {n for call in self._calls if call.layer is layer for n in call.outputs}
        for call in self._calls:
            if made.intersection(call.inputs):
                if not _keeps_classes(call):
                    return []
                made.update(call.outputs)
        if made.intersection(self._loss_terms):
            return []
        return [at for at, number in enumerate(self._outputs) if number in made]


def _is_users(layer: Layer) -> bool:
    return keras_class_name(layer) is None and not has_graph(layer)


def _keeps_classes(call: _Call) -> bool:
    """Whether a call treats all classes alike, and so works on some of them."""
    layer = call.layer
    if keras_class_name(layer) == "TFOpLambda":
        arguments = tf.nest.flatten((call.step.args, call.step.kwargs))
        are_plain = all(x is None or isinstance(x, Wire | numbers.Real) for x in arguments)
        is_known = layer.symbol in ("math.multiply", "math.truediv", "math.sigmoid", "nn.softmax")
        return is_known and are_plain and len(call.inputs) == 1
    if type(layer) is _layers.Rescaling:
        return all(isinstance(x, numbers.Real) for x in (layer.scale, layer.offset))
    return type(layer) in (_layers.Activation, _layers.Softmax, _layers.Dropout, _layers.Identity)


def _leaves(recipe: Recipe) -> Iterator[Recipe]:
    if isinstance(recipe, ModelRecipe):
        for step in recipe.steps:
            yield from _leaves(step.recipe)
    else:
        yield recipe


def _up_to(model: ModelRecipe, reader: Recipe) -> ModelRecipe:
    """The part of a model that leads to `reader`, with that layer's inputs as its outputs."""
    tokens: list[Wire] = []
    steps: list[Step] = []
    needed: set[Wire] = set()
    for step in reversed(model.steps):
        if needed.intersection(step.outputs):
            parts = with_sublayers(step.recipe.source)
            if any(part.weights or hasattr(part, "get_vocabulary") for part in parts):
                raise ValueError(
                    f"The tokens pass through {step.recipe.source.name!r}, which has weights or a "
                    "table that a client would need before it knows its keys. Make the tokens an "
                    "input of the model, and compute them in the dataset."
                )
            steps.append(step)
        elif step.recipe is reader:
            tokens += _wires((step.args, step.kwargs))
        elif isinstance(step.recipe, ModelRecipe) and reader in _leaves(step.recipe):
            inner = _up_to(step.recipe, reader)
            inner.config = inner.config | {"name": f"tokens_{len(tokens)}"}  # A copy per call.
            # Negative numbers belong to no wire of the model.
            found = [Wire(-1 - len(tokens) - at, None, None) for at in range(len(inner.outputs))]
            steps.append(Step(inner, step.args, step.kwargs, found))
            tokens += found
        else:
            continue
        needed.update(_wires((step.args, step.kwargs)))
    # No source, so that a Sequential too is rebuilt from its wires.
    return dataclasses.replace(model, source=None, steps=steps[::-1], outputs=tokens, losses=[])


def _wires(structure: Any) -> list[Wire]:
    return [leaf for leaf in tf.nest.flatten(structure) if isinstance(leaf, Wire)]
