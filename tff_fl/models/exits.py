"""Gives a model early exits, so that a client can hold only its first layers."""

import collections
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tff_fl import keras_3
from tff_fl.slicing.adapter import Adapter
from tff_fl.slicing.exits import mean_of, up_to_exit
from tff_fl.slicing.names import stable_names
from tff_fl.slicing.recipes import Layer, ModelRecipe, Wire, has_graph, snapshot, with_sublayers

layers = tf.keras.layers
Head = Callable[[tuple[int, ...], int], tf.keras.Model]
_POOLS = {
    3: layers.GlobalAveragePooling1D,
    4: layers.GlobalAveragePooling2D,
    5: layers.GlobalAveragePooling3D,
}
_SMALLEST_MAP = 4
_LINEAR = tf.keras.activations.linear


def add_exits(
    model: tf.keras.Model, after: Sequence[str] = (), head: Head | None = None
) -> tf.keras.Model:
    """Returns a model with an exit after each named layer, whose output is the mean of all exits.

    The model's own outputs are exits too. They are ordered by the layers before each, so a
    builder's `exits=[1, 2, 3]` gives tiers of growing depth. If `after` names all outputs but one,
    that one is the last. The result shares `model`'s layers.

        model = add_exits(resnet18((32, 32, 3), 10), ["stage_2_block_2_relu_2"])

    Args:
      model: A Sequential or functional model, whose outputs have one shape.
      after: Names of layers, which may lie in a nested model. One that is an output gets no head.
      head: From an exit's input shape and the number of classes, both as for the factories here, to
        its model. If that ends in logits and `model` in an activation, the exit gets the activation
        too. By default an exit takes the mean over all positions, and then a Dense layer.
    """
    model = keras_3.converted(model)
    recipe, after = snapshot(model), [after] if isinstance(after, str) else list(after)
    if recipe.losses:
        raise ValueError("A model with exits can have no add_loss. Use the layers' regularizers.")
    named = _layers_by_name(model)
    if unknown := [name for name in after if name not in named]:
        raise ValueError(f"The model has no layer {unknown[0]!r}. Use one of {', '.join(named)}.")
    if len(set(after)) < len(after):
        raise ValueError(f"The exits name a layer twice: {after}. Name each once.")

    made: dict[int, list[Any]] = {id(named[name]): [] for name in after}
    inputs = [layers.Input(**arguments) for arguments in recipe.config["inputs"]]
    exits = _called_again(recipe, inputs, made, {})
    if len({tuple(each.shape) for each in exits}) > 1:
        raise ValueError(
            f"The model's outputs have the shapes {[tuple(each.shape) for each in exits]}, and "
            "exits must all predict the same thing. Leave out the other outputs."
        )
    last, trunks, unnamed = exits[-1], list(exits), dict(enumerate(exits))
    for name in after:
        if len(tensors := tf.nest.flatten(made[id(named[name])])) != 1:
            raise ValueError(
                f"The layer {name!r} gives {len(tensors)} tensors in the model's graph, and an "
                "exit needs one. Name another, such as an Identity put after it."
            )
        unnamed = {at: each for at, each in unnamed.items() if each is not tensors[0]}
        if not any(tensors[0] is each for each in exits):
            exits.append(_exit(f"exit_{name.replace('/', '_')}", tensors[0], last, head))
            trunks.append(tensors[0])
    if len(exits) < 2:
        raise ValueError("The model would have only its own output. Name a hidden layer in after.")
    _require_same_ending(exits)
    start = tf.nest.pack_sequence_as(recipe.inputs, inputs)
    depths = [len(tf.keras.Model(start, trunk).layers) for trunk in trunks]
    order = sorted(range(len(exits)), key=lambda at: ([at] == list(unnamed), depths[at]))
    return mean_of(start, [exits[at] for at in order], model.name)


def shorten(model: tf.keras.Model, after: str, head: Head | None = None) -> tf.keras.Model:
    """Returns the plain model that ends in an exit after one layer, the baseline for `add_exits`.

    It shares the layers of `model` up to that one, and `head` is as for `add_exits`.
    """
    model = keras_3.converted(model)
    if len(tf.nest.flatten(snapshot(model).outputs)) > 1:
        raise ValueError("shorten needs a model with one output. Leave out the others.")
    if _layers_by_name(model).get(after) is model.layers[-1]:
        raise ValueError(
            f"{after!r} is the last layer, so nothing would be cut. Name an earlier one."
        )
    return up_to_exit(add_exits(model, [after], head), 1)


def separable_head(input_shape: Sequence[int], num_classes: int) -> tf.keras.Model:
    """A heavy exit for images that gives logits: DepthFL's, without its attention.

    Each pair of separable convolutions halves the map and doubles the channels, down to 4x4.
    """
    if len(input_shape) != 3:
        raise ValueError(f"separable_head needs (height, width, channels), and got {input_shape}.")
    side, channels, stack = max(input_shape[:2]), input_shape[2], []
    while side > _SMALLEST_MAP:
        for stride, filters in (2, channels), (1, 2 * channels):
            stack += [
                layers.SeparableConv2D(filters, 3, stride, "same", use_bias=False),
                layers.BatchNormalization(momentum=0.9, epsilon=1e-5),
                layers.ReLU(),
            ]
        side, channels = -(-side // 2), 2 * channels
    ending = [layers.GlobalAveragePooling2D(), layers.Dense(num_classes)]
    return tf.keras.Sequential([layers.Input(input_shape), *stack, *ending])


def _layers_by_name(model: tf.keras.Model) -> dict[str, Layer]:
    """Names the layers that can have an exit. An adapter stands for the layer within it."""
    names, found = stable_names(model), with_sublayers(model)[1:]
    within = {id(inner) for x in found if isinstance(x, Adapter) for inner in with_sublayers(x)[1:]}
    found = [x for x in found if id(x) not in within and not isinstance(x, layers.InputLayer)]
    short = [names[id(x)].rpartition("/")[2] for x in found]
    uses = collections.Counter(short)
    return {n if uses[n] == 1 else names[id(x)]: x for n, x in zip(short, found, strict=True)}


def _called_again(
    recipe: ModelRecipe, inputs: list[Any], made: dict[int, list[Any]], inherited: dict[str, Any]
) -> list[Any]:
    """The model's outputs for these inputs. `made` gets those of the layers whose ids it has.

    A nested model that holds such a layer is opened, so that a client can leave out its rest.
    """
    tensors = dict(zip(tf.nest.flatten(recipe.inputs), inputs, strict=True))

    def connected(structure: Any) -> Any:
        return tf.nest.map_structure(lambda x: tensors[x] if isinstance(x, Wire) else x, structure)

    for step in recipe.steps:
        layer, args, kwargs = step.recipe.source, connected(step.args), connected(step.kwargs)
        # As in `base(x, training=False)`, which also holds for all layers within.
        given = (
            {"training": kwargs["training"]} if kwargs.get("training") is not None else inherited
        )
        if isinstance(step.recipe, ModelRecipe) and made.keys() & map(
            id, with_sublayers(layer)[1:]
        ):
            outputs = _called_again(step.recipe, tf.nest.flatten(args[0]), made, given)
        else:
            outputs = tf.nest.flatten(layer(*args, **kwargs | (given if _has_modes(layer) else {})))
        made.get(id(layer), []).append(outputs)
        tensors.update(zip(step.outputs, outputs, strict=True))
    return tf.nest.flatten(connected(recipe.outputs))


def _has_modes(layer: Layer) -> bool:
    return "training" in inspect.signature(type(layer).call).parameters


def _exit(name: str, features: Any, last: Any, head: Head | None) -> Any:
    classes, ending = last.shape[-1], _activation_of(last.node.layer)
    if head:
        stack = [keras_3.converted(head(tuple(features.shape[1:]), classes))]
        if _activation_of(stack[0]) is _LINEAR and ending not in (None, _LINEAR):
            stack.append(layers.Activation(ending, name=f"{name}_activation"))
    elif ending is None:
        raise ValueError(
            f"The model ends in a {type(last.node.layer).__name__}, so it is unknown how an exit "
            "should end. Give a head."
        )
    else:
        pools = last.shape.rank == 2 and features.shape.rank in _POOLS
        stack = [_POOLS[features.shape.rank](name="pool")] if pools else []
        stack.append(layers.Dense(classes, ending, name=f"{name}_dense"))
    output = tf.keras.Sequential([layers.Input(features.shape[1:]), *stack], name)(features)
    if not output.shape.is_compatible_with(last.shape):
        raise ValueError(
            f"The {name} gives the shape {output.shape}, and the model {last.shape}. Give a head "
            "that fits both."
        )
    return output


def _require_same_ending(exits: list[Any]) -> None:
    """A mean of logits and probabilities means nothing, and one loss cannot fit both."""
    lasts = (each.node.layer for each in exits)
    known = {ending: x.name for x in lasts if (ending := _activation_of(x)) is not None}
    if len(known) > 1:
        found = (
            f"{name} in {getattr(f, '__name__', type(f).__name__)}" for f, name in known.items()
        )
        raise ValueError(
            f"The exits end in different activations: {' and '.join(found)}. Give them the same."
        )


def _activation_of(last: Layer) -> Any:
    """The function in which a layer or a model ends, or None if that is unknown."""
    if has_graph(last):
        return _activation_of(last.layers[-1])
    if type(last) is layers.Activation and last.activation is _LINEAR:  # It only casts.
        before = tf.nest.flatten([node.inbound_layers for node in last.inbound_nodes[:1]])
        return _activation_of(before[0]) if before else None
    if type(last) in (layers.Dense, layers.Activation):
        return last.activation
    return tf.keras.activations.softmax if type(last) is layers.Softmax else None
