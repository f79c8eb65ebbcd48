"""The examples' methods in eager Keras and NumPy, on a model or its tiers."""

import numpy as np
import tensorflow as tf

import tff_fl
from tests.algorithms import problems as p

cross_entropy = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)


class Client:
    """Extra passes go through a second model, so that they move no statistics."""

    def __init__(self, plan, weights, labels):
        self.model, self.other = (plan.scale_inputs(plan.submodel(), "sqrt") for _ in range(2))
        for model in self.model, self.other:
            model.set_weights(weights)
        self.labels = labels

    def gradients(self, x, y):
        return gradients_of(self.model, x, lambda logits: cross_entropy(y, logits))


def gradients_of(model, x, loss_of):
    with tf.GradientTape() as tape:
        loss = loss_of(model(x, training=True))
    return tape.gradient(loss, model.trainable_variables)


def logit_adjustment(rule, client, x, y):
    prior = (np.bincount(client.labels, minlength=p.CLASSES) + 1) / (len(client.labels) + p.CLASSES)
    offset = np.float32(rule.strength * np.log(prior))
    return gradients_of(client.model, x, lambda logits: cross_entropy(y, logits + offset))


def distillation(rule, client, x, y):
    teacher = tf.nn.softmax(client.other(x, training=True) / rule.temperature)

    def loss_of(logits):
        divergence = tf.keras.losses.KLDivergence()(
            teacher, tf.nn.softmax(logits / rule.temperature)
        )
        return cross_entropy(y, logits) + rule.strength * rule.temperature**2 * divergence

    return gradients_of(client.model, x, loss_of)


def sharpness_aware(rule, client, x, y):
    here = client.gradients(x, y)
    norm = np.sqrt(squares(here))
    weights = client.other.trainable_variables, client.model.trainable_variables
    for moved, weight, gradient in zip(*weights, here, strict=True):
        moved.assign(weight + rule.radius * gradient / norm)
    return gradients_of(client.other, x, lambda logits: cross_entropy(y, logits))


def squares(arrays):
    return sum(float(np.sum(np.square(array))) for array in arrays)


def one_round(rule, model, keep, cohort, number, rate):
    """Steps `model` with a cohort of {id: (x, y)}, and returns the size of the server's step."""
    local = {f.__name__: f for f in (logit_adjustment, distillation, sharpness_aware)}
    gradients = local.get(rule.name, lambda _, client, x, y: client.gradients(x, y))
    start, is_trained = model.get_weights(), [weight.trainable for weight in model.weights]
    sums, holders = ([np.zeros_like(weight) for weight in start] for _ in range(2))
    sizes, spreads = [], []
    for id, (x, y) in cohort.items():
        plan = tff_fl.plan_submodel(model, keep[id % len(keep)])
        units = plan.indices(0, number, id)
        received = [weight.numpy() for weight in plan.gather(start, units)]
        client = Client(plan, received, y)
        for at in range(0, len(y), p.BATCH):
            step = gradients(rule, client, x[at : at + p.BATCH], y[at : at + p.BATCH])
            for weight, gradient in zip(client.model.trainable_variables, step, strict=True):
                weight.assign_sub(rate * gradient)
        delta = [a - b for a, b in zip(client.model.get_weights(), received, strict=True)]
        for k, (change, held) in enumerate(
            zip(plan.scatter(delta, units), plan.held(units), strict=True)
        ):
            sums[k] += len(y) * change.numpy()
            holders[k] += len(y) * np.asarray(held)
        sizes.append(len(y))
        spreads.append(squares(d for d, trained in zip(delta, is_trained, strict=True) if trained))
    mean = [total / np.maximum(count, 1) for total, count in zip(sums, holders, strict=True)]
    size = 1
    if rule.name == "extrapolation":
        length = squares(d for d, trained in zip(mean, is_trained, strict=True) if trained)
        size = max(1, np.average(spreads, weights=sizes) / (2 * (length + rule.epsilon)))
    changes = zip(start, mean, is_trained, strict=True)
    model.set_weights([w + (size if trained else 1) * d for w, d, trained in changes])
    return size
