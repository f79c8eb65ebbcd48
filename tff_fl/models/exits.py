"""Gives a model early exits, so that a client can hold only its first layers."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tff_fl import keras_3
from tff_fl.slicing.exits import mean_of, up_to_exit
from tff_fl.slicing.names import stable_names
from tff_fl.slicing.recipes import Layer, ModelRecipe, Wire, snapshot, with_sublayers

layers = tf.keras.layers
Head = Callable[[tuple[int, ...], int], tf.keras.Model]
_POOLS = {
    3: layers.GlobalAveragePooling1D,
    4: layers.GlobalAveragePooling2D,
    5: layers.GlobalAveragePooling3D,
}
_SMALLEST_MAP = 4


def add_exits(
    model: tf.keras.Model, after: Sequence[str] = (), head: Head | None = None
) -> tf.keras.Model:
    """Returns a model with an exit after each named layer, whose output is the mean of all exits.

    The model's own outputs are exits too. They are ordered by the layers before each, so a
    builder's `exits=[1, 2, 3]` gives tiers of growing depth. The result shares `model`'s layers.

        model = add_exits(resnet18((32, 32, 3), 10), ["stage_2_block_2_relu_2"])

    Args:
      model: A Sequential or functional model, whose outputs have one shape.
      after: Names of layers, which may lie in a nested model. One that is an output gets no head.
      head: From an exit's input shape and the number of classes, both as for the factories here, to
        its model. It must end as `model` does, in logits or in probabilities. By default an exit
        takes the mean over all positions, and then a Dense layer.
    """
    model = keras_3.converted(model)
    recipe, after = snapshot(model), [after] if isinstance(after, str) else list(after)
    if recipe.losses:
        raise ValueError("A model with exits can have no add_loss. Use the layers' regularizers.")
    names = stable_names(model)
    named = {
        names[id(x)]: x for x in with_sublayers(model)[1:] if not isinstance(x, layers.InputLayer)
    }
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
    last, trunks = exits[-1], list(exits)
    for name in after:
        if len(tensors := tf.nest.flatten(made[id(named[name])])) != 1:
            raise ValueError(
                f"The layer {name!r} gives {len(tensors)} tensors in the model's graph, and an "
                "exit needs one. Name another, such as an Identity put after it."
            )
        if not any(tensors[0] is each for each in exits):
            exits.append(_exit(f"exit_{name.replace('/', '_')}", tensors[0], last, head))
            trunks.append(tensors[0])
    if len(exits) < 2:
        raise ValueError("The model would have only its own output. Name a hidden layer in after.")
    start = tf.nest.pack_sequence_as(recipe.inputs, inputs)
    depths = [len(tf.keras.Model(start, trunk).layers) for trunk in trunks]
    order = sorted(range(len(exits)), key=depths.__getitem__)
    return mean_of(start, [exits[at] for at in order], model.name)


def shorten(model: tf.keras.Model, after: str, head: Head | None = None) -> tf.keras.Model:
    """Returns the plain model that ends in an exit after one layer, the baseline for `add_exits`.

    It shares the layers of `model` up to that one, and `head` is as for `add_exits`.
    """
    if len(tf.nest.flatten(model.outputs)) > 1:
        raise ValueError("shorten needs a model with one output. Leave out the others.")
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
    classes = last.shape[-1]
    if head:
        stack = [keras_3.converted(head(tuple(features.shape[1:]), classes))]
    else:
        pools = last.shape.rank == 2 and features.shape.rank in _POOLS
        stack = [_POOLS[features.shape.rank](name="pool")] if pools else []
        stack.append(layers.Dense(classes, _activation_of(last.node.layer), name=f"{name}_dense"))
    output = tf.keras.Sequential([layers.Input(features.shape[1:]), *stack], name)(features)
    if not output.shape.is_compatible_with(last.shape):
        raise ValueError(
            f"The {name} gives the shape {output.shape}, and the model {last.shape}. Give a head "
            "that fits both."
        )
    return output


def _activation_of(last: Layer) -> Any:
    """How the model's last layer ends."""
    if isinstance(last, tf.keras.Model):
        return _activation_of(last.layers[-1])
    if type(last) in (layers.Dense, layers.Activation):
        return last.activation
    if type(last) is layers.Softmax:
        return "softmax"
    raise ValueError(
        f"The model ends in a {type(last).__name__}, so it is unknown how an exit should end. "
        "Give a head."
    )
