"""Random flips and shifts of the images that a client trains on."""

import dataclasses

import tensorflow as tf

from tff_fl.rounds import Batch, Rule, RuleClient


@dataclasses.dataclass(frozen=True)
class Augment(Rule):
    """Draws anew for each image in each step. Evaluation sees the images as they are.

    With `flip`, half of the images are mirrored from left to right. Each is then moved by up to
    `shift` pixels along both axes, and its edge is repeated to fill the gap.
    """

    flip: bool = False
    shift: int = 0

    def __post_init__(self) -> None:
        if self.shift not in range(2**16):
            raise ValueError(f"shift is {self.shift}; give a whole number of pixels, from 0.")

    def batch(self, client: RuleClient, batch: Batch) -> Batch:
        x = batch.x
        if not tf.is_tensor(x) or x.shape.rank not in (3, 4) or None in x.shape[1:3]:
            raise ValueError("Flips and shifts need one input: images of a fixed height and width.")
        if any(y.shape[1:3] == x.shape[1:3] for y in tf.nest.flatten(batch.y)):
            raise ValueError("The labels are images too, and flips and shifts would not move them.")
        count, (height, width), most = tf.shape(x)[0], x.shape[1:3], int(self.shift)
        if most >= min(height, width):
            raise ValueError(f"The images are {height} by {width}; shift by fewer than {most}.")
        moves = tf.random.stateless_uniform([2, count, 1], client.seed(), -most, most + 1, tf.int32)
        rows = tf.clip_by_value(tf.range(height) + moves[0], 0, height - 1)
        columns = tf.clip_by_value(tf.range(width) + moves[1], 0, width - 1)
        if self.flip:
            is_mirrored = tf.random.stateless_uniform([count, 1], client.seed()) < 0.5
            columns = tf.where(is_mirrored, width - 1 - columns, columns)
        moved = tf.gather(tf.gather(x, rows, batch_dims=1), columns, axis=2, batch_dims=1)
        return batch._replace(x=tf.ensure_shape(moved, x.shape))
