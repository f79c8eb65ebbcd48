"""Every private TFF, Keras, TensorFlow and Ray name that tff_fl uses, each with its reason.

A port to other versions of those libraries starts here. `slicing`, which must not import TFF, also
knows some Keras internals: in `recipes.py`, `names.py`, `rebuild.py`, `rescaling.py` and
`layers/operations.py`; and TensorFlow's, in `operations.py`, as does `raw_draws.py`.
Keras 3's are in `keras_state.py`, which also seeds Keras 2, and in `keras_3/`. AutoGraph's are in
`autograph.py`, and a few more in `tensors.py`, `datasets.py` and `start_up.py`. Two subclasses, in
`datasets.py` and `bound.py`, know those of their bases.
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import cancellation, context, core
from tensorflow.python.framework import auto_control_deps_utils, kernels, op_def_registry, ops
from tensorflow.python.ops import resource_variable_ops, script_ops
from tensorflow.python.util import _pywrap_util_port
from tensorflow_federated.python.aggregators import differential_privacy
from tensorflow_federated.python.core.impl.compiler import array
from tensorflow_federated.python.core.impl.context_stack import runtime_error_context
from tensorflow_federated.python.core.impl.types import type_conversions
from tensorflow_federated.python.learning.metrics import keras_finalizer
from tensorflow_federated.python.learning.models import keras_utils
from tensorflow_federated.python.learning.optimizers import (
    adafactor,
    adagrad,
    adam,
    adamw,
    rmsprop,
    scheduling,
    sgdm,
    yogi,
)

from tff_fl._internal import attributes, keras_state, stacks

autocast_variable = stacks.keras_internals("mixed_precision.autocast_variable")
compile_utils = stacks.keras_internals("engine.compile_utils")
keras_backend = stacks.keras_internals("backend")
losses_utils = stacks.keras_internals("utils.losses_utils")
_saving_lib = stacks.keras_internals("saving.saving_lib")


class KerasParts(NamedTuple):
    """The arguments that a `from_keras_model` was given."""

    model: tf.keras.Model
    losses: Sequence[tf.keras.losses.Loss]
    loss_weights: Sequence[float]
    metric_fns: Any  # (name, function that makes the metric) pairs, or lists of them by output.
    from_tff: bool = False
    precision: str = "float32"


def keras_parts(model: object) -> KerasParts | None:
    """Opens a result of TFF's `from_keras_model`, which has no accessors. None for any other."""
    if not isinstance(model, keras_utils._KerasModel):
        return None
    # TFF appends its own metrics to the user's, starting with the loss.
    own = max(i for i, metric in enumerate(model._metrics) if metric.name == "loss")
    metric_fns = [
        (m.name, functools.partial(new_metric, model._metric_constructors.get(m.name, m)))
        for m in model._metrics[:own]
    ]
    return KerasParts(model._keras_model, model._loss_fns, model._loss_weights, metric_fns, True)


def new_metric(given: Any) -> tf.keras.metrics.Metric:
    """A copy of a metric, or a function's. TFF refuses a metric that its config cannot copy."""
    return keras_finalizer.create_keras_metric(given)


def is_custom(part: tf.keras.losses.Loss | tf.keras.metrics.Metric) -> bool:
    """Whether a loss or metric runs code that is not Keras's. A wrapper hides its function."""
    is_loss = isinstance(part, tf.keras.losses.Loss)
    method = type(part).call if is_loss else type(part).update_state
    wrapped = getattr(part, "fn", None) or getattr(part, "_fn", method)
    return not all(map(stacks.is_keras_own, (method, wrapped, type(part).__call__)))


def as_read_by(layer: tf.keras.layers.Layer, variable: tf.Variable, value: tf.Tensor) -> tf.Tensor:
    """Casts a variable's value as its layer would read it under mixed precision."""
    casts = isinstance(variable, autocast_variable.AutoCastVariable)
    return tf.cast(value, layer.compute_dtype) if casts else value


def computing_in(dtype: tf.DType) -> dict[str, tf.DType]:
    """The attribute by which a built layer casts its input. Its policy has no public setter."""
    return {"_compute_dtype_object": dtype}


def mask_of(tensor: Any) -> tf.Tensor | None:
    """Returns a tensor's mask, which Keras passes along as an attribute."""
    return losses_utils.get_mask(tensor)


def with_mask(tensor: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """A copy of `tensor` that has this mask."""
    if mask is not None:
        tensor = tf.identity(tensor)
        tensor._keras_mask = mask
    return tensor


def masked_like(tensor: tf.Tensor, source: tf.Tensor) -> tf.Tensor:
    """`tensor`, with the mask of `source` if it has none."""
    return with_mask(tensor, mask_of(source)) if mask_of(tensor) is None else tensor


def logits_of(output: tf.Tensor, from_logits: bool, op: str) -> tf.Tensor | None:
    """The logits that a cross-entropy would find behind an output, whose last `op` it undoes."""
    logits, are_found = keras_backend._get_logits(output, from_logits, op, "the loss")
    return logits if are_found else None


def matched_and_masked(labels: Any, output: Any, weights: Any) -> tuple[Any, Any, Any]:
    """Matches a loss's arguments in type and rank, and applies their mask, as `fit` does."""
    labels, output, weights = compile_utils.match_dtype_and_rank(labels, output, weights)
    return labels, output, losses_utils.apply_mask(output, weights, mask_of(output))


def in_common_dtype(losses: list[tf.Tensor]) -> list[tf.Tensor]:
    """Casts the terms of a loss to one type, as `fit` does."""
    return losses_utils.cast_losses_to_common_dtype(losses)


def invented_output_names(outputs: Any) -> list[str]:
    """Returns the names that `fit` gives a subclassed model's outputs."""
    return compile_utils.create_pseudo_output_names(outputs)


def metrics_of_layers(model: tf.keras.Model) -> list[tf.keras.metrics.Metric]:
    """Lists the metrics of `add_metric`. In a TensorFlow 1 graph, `model.metrics` cannot."""
    return list({id(m): m for layer in all_layers(model) for m in layer._metrics}.values())


def forget_earlier_losses(model: tf.keras.Model) -> None:
    """Clears the losses of earlier calls, which Keras keeps in a TensorFlow 1 graph."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        for layer in all_layers(model):
            layer._losses.clear()


def all_layers(model: tf.keras.Model) -> list[tf.keras.layers.Layer]:
    """The model and every layer in it; `layers` omits cells, wrapped layers and nested ones."""
    return list(model._flatten_layers())


def give_shape(model: tf.keras.Model, old: tf.Variable, shape: Sequence[int]) -> None:
    """Puts zeros of another shape in the place of a weight, wherever the model's layers hold it.

    A copy from the layers' configs could neither keep a tie nor narrow a Dense layer's input.
    """
    new = tf.Variable(tf.zeros(shape, old.dtype), old.trainable, constraint=old.constraint)
    if isinstance(old, autocast_variable.AutoCastVariable):
        new = autocast_variable.create_autocast_variable(new)

    def exchanged(value: Any) -> Any:
        if isinstance(value, functools.partial):  # A regularizer's loss.
            return functools.partial(value.func, *map(exchanged, value.args), **value.keywords)
        return new if value is old else value

    for layer in all_layers(model):
        vars(layer).update({name: new for name, value in vars(layer).items() if value is old})
        for held in layer._trainable_weights, layer._non_trainable_weights, layer._callable_losses:
            held[:] = map(exchanged, held)
    # Keras's symbolic tensors keep the old one alive.
    tf.raw_ops.AssignVariableOp(resource=old.handle, value=tf.zeros([0], old.dtype))


@contextlib.contextmanager
def outputs_noted(model: tf.keras.Model) -> Iterator[dict[int, list[Any]]]:
    """Gives what each layer returns within it, by the layer's `id`.

    Keras has no hook after a call. In a trace, this method gives it the function to call.
    """
    method = "_autographed_call"
    noted: dict[int, list[Any]] = {}

    def note(layer: tf.keras.layers.Layer) -> Callable[..., Any]:
        call = getattr(type(layer), method)(layer)

        @functools.wraps(call)
        def noting(*args: Any, **kwargs: Any) -> Any:
            outputs = call(*args, **kwargs)
            noted.setdefault(id(layer), []).append(outputs)
            return outputs

        return noting

    with attributes.replaced((x, method, functools.partial(note, x)) for x in all_layers(model)):
        yield noted


def saved_attributes(holder: Any) -> dict[str, Any]:
    """Lists the attributes in which Keras looks for layers when it saves weights, in its order."""
    return dict(_saving_lib._walk_trackable(holder))


def has_saved_state(thing: object) -> bool:
    """Whether Keras gives it a group of its own in a file of weights."""
    return _saving_lib._is_keras_trackable(thing)


def arguments_of(node: Any) -> tuple[Any, dict[str, Any]]:
    """The first argument of a layer's call and the others by name, as Keras saves them."""
    spec = node.layer._call_spec
    first, args, kwargs = spec.split_out_first_arg(node.call_args, node.call_kwargs)
    return first, dict(zip(spec.arg_names[1:], args, strict=False)) | kwargs


def snake_case(class_name: str) -> str:
    """Spells a class's name as Keras names the groups of a file of weights."""
    return _saving_lib.generic_utils.to_snake_case(class_name)


@contextlib.contextmanager
def outside_the_trace() -> Iterator[None]:
    """Leaves the trace, to build a model. In `tf.init_scope` alone, Keras would still see it."""
    with tf.init_scope():
        graphs = ops._default_graph_stack.stack
        suspended, graphs[:] = list(graphs), []
        try:
            yield
        finally:
            graphs[:] = suspended


def variables_made_eagerly() -> contextlib.AbstractContextManager[None]:
    """Makes variables eagerly. A `tf.function` refuses those that it makes at every trace."""

    def outside(_: Any, **arguments: Any) -> tf.Variable:
        with tf.init_scope():
            return resource_variable_ops.default_variable_creator_v2(**arguments)

    return tf.variable_creator_scope(outside)


@contextlib.contextmanager
def variables_unwatched() -> Iterator[None]:
    """Hides a trial's variables from the trace around it, which could not be called without them.

    A trace notes every variable that is used while it lasts, even in `tf.init_scope`.
    """
    graph, known = tf.compat.v1.get_default_graph(), []
    while hasattr(graph, "_watched_variables"):
        known.append((graph._watched_variables, list(graph._watched_variables)))
        graph = graph.outer_graph
    yield
    for watched, before in known:
        watched.clear()
        watched.update(before)


def value_behind(handle: tf.Tensor) -> np.ndarray | None:
    """The value of a variable that a function has captured. None for any other resource."""
    known = handle._handle_data
    if handle.dtype != tf.resource or known is None or not known.shape_and_type:
        return None
    dtype = tf.as_dtype(known.shape_and_type[0].dtype)
    return np.asarray(tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype))


def mark_as_loaded_later(variable: tf.Variable) -> None:
    """Promises that a computation assigns it before any read. A trace sees only its handle."""
    variable.handle._tff_fl_spec = tf.TensorSpec(variable.shape, variable.dtype)


def without_value(handle: tf.Tensor) -> tf.Tensor | None:
    """For a marked variable, the handle of an empty one in this graph. `tf.Variable` fills it."""
    if (spec := getattr(handle, "_tff_fl_spec", None)) is None:
        return None
    return resource_variable_ops.UninitializedVariable(shape=spec.shape, dtype=spec.dtype).handle


def written_by(function: Any) -> list[tuple[tf.Tensor, tf.DType]]:
    """The handle and dtype of each captured variable that a concrete function may change.

    TensorFlow works this out to order reads and writes, and does not publish it.
    """
    read_only = auto_control_deps_utils.get_read_only_resource_input_indices_graph(function.graph)
    first = len(function.inputs) - len(function.captured_inputs)
    return [
        (handle, tf.as_dtype(known.shape_and_type[0].dtype))
        for at, handle in enumerate(function.captured_inputs, first)
        if handle.dtype == tf.resource and at not in read_only
        if (known := getattr(handle, "_handle_data", None)) and known.shape_and_type
    ]


@contextlib.contextmanager
def fresh_layer_names() -> Iterator[None]:
    """Numbers unnamed layers as a new process would; `clear_session` does, but resets much else."""
    counters = keras_backend.get_default_graph_uid_map()
    previous = dict(counters)
    counters.clear()
    try:
        with keras_state.unset_in_keras_3("object_name_uids"):
            yield
    finally:
        counters.clear()
        counters.update(previous)


def random_layers(model: tf.keras.Model) -> list[tf.keras.layers.Layer]:
    """The layers that can draw masks or noise; Keras marks them only by a private attribute."""
    return [layer for layer in all_layers(model) if hasattr(layer, "_random_generator")]


@contextlib.contextmanager
def drawing_from(model: tf.keras.Model, generator: tf.random.Generator) -> Iterator[None]:
    """Points the model's random layers at `generator`. Keras's own switch is process-wide."""
    sources = [layer._random_generator for layer in random_layers(model)]
    before = [dict(vars(source)) for source in sources]
    for source in sources:
        vars(source).update(_generator=generator, _rng_type="stateful", _built=True)
    try:
        yield
    finally:
        for source, state in zip(sources, before, strict=True):
            vars(source).clear()
            vars(source).update(state)


def is_sgd(optimizer: object) -> bool:
    """Tells whether it is TFF's SGD, with momentum or without, which has no public class."""
    return type(optimizer) is sgdm._SGD


def is_plain_sgd(optimizer: object) -> bool:
    """Tells whether it is TFF's SGD without momentum, whose step needs no state."""
    return isinstance(optimizer, sgdm._SGD) and not optimizer._momentum


def steps_entry_by_entry(optimizer: object) -> bool:
    """Whether it is one of TFF's optimizers in which no entry's step depends on another's."""
    kinds = sgdm._SGD, adagrad._Adagrad, adam._Adam, adamw._AdamW, rmsprop._RmsProp, yogi._Yogi
    return type(getattr(optimizer, "_optimizer", optimizer)) in kinds


def rests_without_gradient(optimizer: object) -> bool:
    """Whether a gradient of zero leaves an entry and its slots as they are."""
    own = getattr(optimizer, "_optimizer", optimizer)
    return type(own) is adagrad._Adagrad or (is_sgd(own) and is_plain_sgd(own))


def is_adafactor(optimizer: object) -> bool:
    """Tells whether it is Adafactor, whose state changes type in a step, which TFF forbids."""
    return isinstance(optimizer, adafactor._AdafactorOptimizer)


def has_own_schedule(optimizer: object) -> bool:
    """Whether it comes from TFF's `schedule_learning_rate`."""
    return isinstance(optimizer, scheduling._ScheduledLROptimizer)


def optimizer_epsilon(optimizer: object) -> float | None:
    """Returns an optimizer's epsilon, which `get_hparams` may omit and a schedule hides."""
    return getattr(getattr(optimizer, "_optimizer", optimizer), "_epsilon", None)


def optimizer_name(optimizer: object) -> str:
    """Names an optimizer by its private class. Runs store the names, so a port must keep them."""
    return type(optimizer).__name__.strip("_")


def is_private_query_state(state_type: tff.Type) -> bool:
    """Whether it is that of a `DifferentiallyPrivateFactory`, whose class TFF does not export."""
    return getattr(state_type, "python_container", None) is differential_privacy.DPAggregatorState


def content_of(computation: tff.Computation) -> tuple[list[float], list[str]]:
    """Lists a computation's float literals and scalars, and its ops with their other constants.

    TFF's aggregators keep some parameters, such as a clipping norm, only in a traced computation.
    """
    floats: list[float] = []
    rest: list[str] = []

    def read(message: Any) -> None:
        kind = message.DESCRIPTOR.name
        if kind == "Any":
            graph = tf.compat.v1.GraphDef.FromString(message.value)
            # Functions have generated names, and no order that lasts.
            bodies = sorted((f.node_def for f in graph.library.function), key=constants_in)
            for body in graph.node, *bodies:
                rest.extend(sorted(node.op for node in body))
                for text, is_float in constants_in(body):
                    floats.append(float(text)) if is_float else rest.append(text)
        elif kind in ("FloatList", "DoubleList"):
            floats.extend(float(f"{value:.7g}") for value in message.value)
        elif kind.endswith("List"):
            rest.append(str(message))
        else:
            for field, value in message.ListFields():
                if field.message_type and field.name != "type":
                    for part in [value] if hasattr(value, "ListFields") else value:
                        read(part)

    def constants_in(nodes: Any) -> list[tuple[str, bool]]:
        values = [tf.make_ndarray(n.attr["value"].tensor) for n in nodes if n.op == "Const"]
        return [
            (str(value[()]), True)
            if value.ndim == 0 and value.dtype.kind == "f"
            else (str(value.tolist()), False)
            for value in values
            if value.dtype != object  # Assertions' messages hold generated names.
        ]

    read(tff.framework.serialize_computation(computation))
    return floats, rest


def python_op(function: Callable[..., np.ndarray], argument: tf.Tensor, dtype: tf.DType) -> Any:
    """Calls a module's function. `tf.numpy_function`'s dies with its graph, which TFF discards."""
    token = f"{function.__module__}.{function.__name__}"
    script_ops._py_funcs._funcs[token] = function
    return tf.raw_ops.PyFunc(input=[argument], token=token, Tout=[dtype])[0]


# The runtime.

# A resource of this name is made anew by each run of its op, and freed with its last handle.
ANONYMOUS_RESOURCE = context.anonymous_name().encode()


def op_signature(op: str) -> Any:
    """An op's `OpDef`, or None. A function's body names each input by its producer's signature."""
    return op_def_registry.get(op)


def add_function(function_def: Any) -> None:
    """Registers a function. The public `wrap_function` copies the graph op by op, in Python."""
    context.context().add_function_def(function_def)


def remove_function(name: str) -> None:
    """Frees a function of `add_function`, with its kernels."""
    context.context().remove_function(name)


def function_attributes(optimize: bool, one_thread: bool) -> tuple[Any, ...]:
    """What TensorFlow sends with each function call, the user's `tf.config` settings included."""
    serialized = context.context().function_call_options.config_proto_serialized
    config = tf.compat.v1.ConfigProto.FromString(serialized)
    rewrites = config.graph_options.rewrite_options
    if not optimize:
        rewrites.disable_meta_optimizer = True
    elif has_only_cpus() and not rewrites.ListFields():
        # The other optimizers, and a second pass, take seconds on a large graph and gain nothing.
        rewrites.optimizers.extend(["function", "dependency", "remap"])
        rewrites.meta_optimizer_iterations = rewrites.ONE
    executor = "SINGLE_THREADED_EXECUTOR" if one_thread else ""
    return ("executor_type", executor, "config_proto", config.SerializeToString())


def has_only_cpus() -> bool:
    return all(device.device_type == "CPU" for device in tf.config.list_logical_devices())


# The attribute with which the usual executor runs a `While` as it does a traced one.
AS_TRACED_LOOPS = {"_lower_using_switch_merge": tf.compat.v1.AttrValue(b=True)}


def fit_for_one_thread(node: Any) -> None:
    """Keeps a loop whole, as the one-thread executor needs, and gives its products to oneDNN."""
    node.attr.pop("_lower_using_switch_merge", None)
    if node.op == "MatMul" and node.attr["T"].type == tf.float32 and onednn_is_on():
        node.op, node.attr["_kernel"].s = "_MklMatMul", b"MklNameChangeOp"


def kept_apart(function: Any) -> dict[str, Any]:
    """Bars a `FunctionDef` from being inlined, and gives the attributes of a call to it."""
    function.attr["_noinline"].b = True
    _, executor, _, config = function_attributes(optimize=True, one_thread=True)
    values = {"executor_type": executor.encode(), "config_proto": config}
    return {name: tf.compat.v1.AttrValue(s=value) for name, value in values.items()}


def cancellation_manager() -> Any:
    """Stops running graphs through its `start_cancel`. TensorFlow has no public way."""
    return cancellation.CancellationManager()


def call_function(
    name: str, inputs: list[tf.Tensor], outputs: int, options: tuple[Any, ...], manager: Any
) -> list[tf.Tensor]:
    """Runs a function. The public call is slow, and keeps one `manager` for all threads."""
    handle = context.context()._handle
    try:
        return pywrap_tfe.TFE_Py_ExecuteCancelable(
            handle, "", name, inputs, options, manager._impl, outputs
        )
    except core._NotOkStatusException as status:
        raise core._status_to_exception(status) from None


def view_of(tensor: tf.Tensor) -> np.ndarray:
    """An eager tensor's own memory, where `numpy()` would copy it."""
    return tensor._numpy()


def has_seeded_reshuffle(dataset: tf.data.Dataset) -> bool:
    """Whether a dataset's order depends on how often it was read. Its stages are not public."""
    reshuffles = getattr(dataset, "_reshuffle_each_iteration", False)
    if (reshuffles or getattr(dataset, "_rerandomize", False)) and (
        dataset._seed.numpy() or dataset._seed2.numpy()
    ):
        return True
    return any(has_seeded_reshuffle(source) for source in dataset._inputs())


def onednn_is_on() -> bool:
    """Tells whether oneDNN is on. TensorFlow reads its switch once, and does not publish it."""
    return has_onednn() and _pywrap_util_port.IsMklEnabled()


@functools.cache
def has_onednn() -> bool:
    """Whether this build of TensorFlow has oneDNN's kernels, as those for macOS do not."""
    return bool(kernels.get_registered_kernels_for_op("_MklMatMul").kernel)


def has_onednn_form(op: str) -> bool:
    """Whether TensorFlow may put an op of oneDNN in its place, which could round differently."""
    return any(op_signature(prefix + op) is not None for prefix in ("_Mkl", "_MklNative"))


def stock_accepts_dtype(value: Any, dtype: type) -> bool:
    """Applies the stock runtime's rule for casting an argument, so that ours takes the same."""
    return array.is_compatible_dtype(value, dtype)


def element_spec(element_type: tff.Type) -> Any:
    """The `element_spec` that TFF gives a sequence in a graph, which fixes its tensors' order."""
    return type_conversions.type_to_tf_structure(element_type)


def no_context_was_chosen() -> bool:
    """Whether this thread has the context that importing TFF gives it, or one set up just like it.

    TFF does not mark that context. Its settings are only in the closures of its executor factory.
    """
    bottom, *installed = tff.framework.get_context_stack()._stack
    if installed:
        return False
    if isinstance(bottom, runtime_error_context.RuntimeErrorContext):  # In any other thread.
        return True
    if not starts_stock_worker(bottom):
        return False
    make = bottom.executor_factory._executor_stack_fn

    def closure(function: Any) -> Any:
        return inspect.getclosurevars(function).nonlocals

    start = closure(closure(make)["service_manager"].get_stub)["start_process"]
    settings = {**closure(make), **closure(start)}
    defaults = tff.framework.local_cpp_executor_factory.__kwdefaults__
    return all(settings[name] == value for name, value in defaults.items())


def starts_stock_worker(context: Any) -> bool:
    """Whether it is a synchronous context that runs TFF's worker, as the default one does."""
    if type(context) is not tff.framework.SyncExecutionContext:
        return False
    make = getattr(context.executor_factory, "_executor_stack_fn", None)
    return getattr(make, "__qualname__", "").startswith("local_cpp_executor_factory.")


def call_through(computation: tff.Computation, context: tff.framework.SyncContext) -> None:
    """Has `context` take this one computation's calls, in place of the thread's current one."""
    computation._context_stack = types.SimpleNamespace(current=context)


def stock_worker_binary() -> Path:
    """TFF's C++ worker. TFF's own launcher gives no way to end the process that it starts."""
    return Path(tff.__file__).parent / "data" / "worker_binary"


@contextlib.contextmanager
def ray_address_discovery_off() -> Iterator[None]:
    """Applies Ray's switch for it to this process, where Ray read it once, at import."""
    from ray._private import ray_constants

    previous = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = previous


def ray_reread_authentication() -> None:
    """Has Ray read its mode and token from the environment anew. It keeps them past shutdown."""
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    AuthenticationTokenLoader.instance().reset_cache()
    Config.initialize("")


def ray_raise_flag(name: str) -> None:
    """Leaves a key on Ray's head. Ray's public way to signal tasks is an actor, which can be lost.

    Gives up soon if the head does not answer, as when one SIGTERM ended both it and this process.
    """
    from ray.exceptions import RayError
    from ray.experimental import internal_kv

    head = internal_kv.internal_kv_get_gcs_client()
    with contextlib.suppress(RayError):
        head.internal_kv_put(name.encode(), b"", True, b"tff_fl", timeout=2)


def ray_flag_is_raised(name: str) -> bool:
    from ray.experimental import internal_kv

    return internal_kv._internal_kv_exists(name, namespace="tff_fl")
