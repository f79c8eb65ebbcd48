"""Trains a model of images or table rows on federated clients.

Examples:
  tff-fl-emnist --output_dir=runs/digits
  tff-fl-emnist --data=mnist --model=cnn --keep=dense=410 --output_dir=runs/mnist
  tff-fl-emnist --data=visits.csv --client_column=clinic --label_column=outcome
  tff-fl-emnist --data=clinics/ --task=regression --label_column=days
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import tff_fl
from tff_fl._internal.choices import KERAS_DATA

from .flags import algorithm_flags
from .flags.command import run_command, start_tensorflow
from .flags.data_flags import DRAFT, READER_FLAGS
from .flags.options import Flag, Options
from .tasks import models, trainer
from .tasks.model_fns import predictor_fn

if TYPE_CHECKING:
    from tff_fl.data import FederatedData

_SCALING_CNNS = "cnn_centred", "cnn_centred_keras", "cnn_wide", "cnn_wide_torch"
_CNNS = sorted(["cnn", "cnn_batch_norm", "cnn_dropout", *_SCALING_CNNS])
MODELS = {name: name for name in (*_CNNS, "mlp", "resnet18", "resnet20_strided", "resnet34")}
MODELS |= {"2nn": "two_nn", "2nn_centred": "two_nn_centred"}
_SCALING_PIXELS = "2nn_centred", *_SCALING_CNNS
_NAMED_DATA = ", ".join(["digits", "emnist", *KERAS_DATA])
_CHOICES = f"{', '.join(MODELS)}, module:factory, a .keras file"
GROUPS = {
    "Data and model": [
        Flag("data", str, "digits", f"{_NAMED_DATA}, or the path of a file or folder."),
        Flag("model", str, None, f"{_CHOICES}. Else cnn or mlp."),
        *models.FLAGS,
        *READER_FLAGS,
        DRAFT,
        *algorithm_flags.IMAGE_FLAGS,
    ],
    **trainer.GROUPS,
}


def train(options: Options) -> None:
    the_trainer = trainer.Trainer(options, "emnist", MODELS)
    the_trainer.check_flags(READER_FLAGS)
    if options.given("write_schema"):
        the_trainer.write_draft(tff_fl.data.load)
        return

    def factory_for(data: "FederatedData") -> models.Factory:
        the_trainer.model.require_scaled(data)
        model = options.take("model", "cnn" if len(data.input_shape) == 3 else "mlp")
        is_rescaled = (
            data.settings.get("scale_channels") or data.settings.get("scale_pixels") is False
        )
        if model in _SCALING_PIXELS and is_rescaled:
            raise ValueError(
                f"--model={model} scales its pixels itself, from 0 to 1. Leave out "
                "--scale_channels and --noscale_pixels."
            )
        outputs = data.num_classes or data.train.element_spec[1].shape[-1]
        return the_trainer.model.factory(model, input_shape=data.input_shape, num_classes=outputs)

    start_tensorflow()
    with the_trainer.runtime:
        data, build = the_trainer.read(tff_fl.data.load, factory_for)
        _, folder = the_trainer.train(data, predictor_fn(build, data, the_trainer.measures))
    print(f"The results are in {folder}.")


def main(arguments: Sequence[str] | None = None) -> None:
    run_command(train, __doc__, GROUPS, arguments)


if __name__ == "__main__":
    main()
