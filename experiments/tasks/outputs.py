"""What a binary prints, and the files that it adds to those of `training.run`."""

import math
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tff_fl._internal.choices import RECALL

from ..flags.options import Flag, Options

if TYPE_CHECKING:
    from tff_fl.data import FederatedData
    from tff_fl.training import Callback, Result

EXPORT_PERSONAL = Flag(
    "export_personal",
    list,
    None,
    "Saves the personal models of these client ids, or of all. It works on a finished run too.",
    brief=False,
    recorded=False,
)
_ALL = ["all"]


class DerivedFiles:
    """The files that a binary makes from its runs' results, such as a figure.

    They are removed when a run trains, and the binary writes those that are missing. So they never
    describe an earlier model, even after a crash, and a finished run keeps its own.
    """

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self._paths = [folder / name for name in names]
        self.outdated = False

    def callback(self) -> "Callback":
        """The callback that removes them when a run begins to train."""
        from tff_fl.training import Callback

        class Outdating(Callback):
            def before_training(_) -> None:
                if not self.outdated:
                    for path in self._paths:
                        path.unlink(missing_ok=True)
                self.outdated = True

        return Outdating()


def read_exports(options: Options) -> list[str]:
    """Reads `--export_personal`: clients' ids, or `all`."""
    words = options.take(EXPORT_PERSONAL.name) or []
    if words != _ALL and not all(word.isdecimal() for word in words):
        raise ValueError(
            f"--export_personal={','.join(words)} cannot be read. Give all, or numbers from the "
            "column id of client_metrics.csv, with commas between."
        )
    return words


def clients_to_export(words: list[str], process: Any, data: "FederatedData") -> list[int]:
    """Returns the ids of the clients whose models to export, checked before any training."""
    from tff_fl.data.clients.membership import client_ids, require_client
    from tff_fl.rounds.info import info_of

    if words and not getattr(info_of(process), "personal", None):
        raise ValueError(
            "--export_personal needs personal models. Pass --rule=ditto, --local_layers or "
            "--personalize_epochs."
        )
    if words == _ALL:
        return client_ids(data).tolist()
    for word in words:
        require_client(data, int(word))
    return list(map(int, words))


def export_personal(ids: list[int], result: "Result", folder: Path) -> None:
    """Saves these clients' personal models in the run's folder."""
    from tff_fl.training.output.saved_model import save_model

    # With the round in its name, a file stays true when the run is extended.
    name = f"model_client_{{}}_round_{len(result.metrics)}.keras"
    remarks = [save_model(folder / name.format(id), result.personal_model(id)) for id in ids]
    if ids:
        print(f"Personal models saved as {folder / name.format('ID')}: {len(ids)}.")
        if remarks[0]:
            print(remarks[0])


def write_draft(data: "FederatedData", name: str) -> None:
    """Writes the data's schema to a new file. One that exists may hold somebody's edits."""
    if os.path.lexists(path := Path(name).expanduser()):
        raise FileExistsError(f"{path} exists, and is never overwritten; name a new file.")
    data.schema.write(path)
    print(f"The schema is in {path}. Use it with --schema.")
    if not data.schema.public:
        print(
            "It was measured on this data. For differential privacy, replace its figures and lists "
            'by public knowledge, and then set "public" to true.'
        )


def show_data(data: "FederatedData") -> None:
    """Prints the data's sizes, and what the reader decided."""
    held_out = f", {len(data.validation)} validation clients" if data.validation else ""
    sizes = (
        f"Data: {data.train.num_examples:,} training examples on {len(data.train):,} clients"
        f"{held_out}, {data.test.num_examples:,} test examples."
    )
    print(sizes, *data.notes, sep="\n", file=sys.stderr)


def print_summary(summary: Mapping[str, Any]) -> None:
    """Prints a run's last figures, any of which may be undefined, uncounted or withheld."""
    last, total = summary["last_round"], summary["total"]
    print(f"After round {last['round']}:")
    for name, value in last.items():
        if name.startswith(("test_", "validation_", "persistence_", "popular_")):
            print(f"  {name:32} {_shown(name, value)}")
    for split, spread in summary["by_client"].items():
        mean = next((name for name in spread if name.startswith("mean_")), None)
        if spread["clients"] > 1 and mean:
            name = mean.removeprefix("mean_")
            print(
                f"  {split} {name} over {spread['clients']} clients: "
                f"mean {_shown(name, spread[mean])}, "
                f"worst tenth {_shown(name, spread.get(f'worst_tenth_{name}'))}"
            )
    if best := summary.get("best_round"):
        names = "test_loss", "test_accuracy", f"test_{RECALL}"
        shown = [f"{name} {_shown(name, best[name])}" for name in names if name in best]
        print(f"The best model is that of round {best['round']}. {', '.join(shown)}")
    forms = {"bytes_down": "{:,.0f} bytes down", "bytes_up": "{:,.0f} up", "seconds": "{:.3g} s"}
    costs = [
        form.format(total[name] / last["round"])
        for name, form in forms.items()
        if _is_known(last.get(name)) and _is_known(total.get(name))
    ]
    if costs:
        print(f"Per round: {', '.join(costs)}.")
    if _is_known(dropped := total.get("clients_dropped")) and dropped:
        print(f"{dropped} client updates were dropped as empty or not finite.")
    _print_clock(summary)


def _print_clock(summary: Mapping[str, Any]) -> None:
    if "simulated_seconds" in summary["last_round"]:
        print(f"Simulated time: {summary['last_round']['simulated_seconds']:,.3f} s.")
    if not (found := summary.get("devices")):
        return
    never, unable = found["never_contributed"], found["unable"]
    print(
        f"  {never['clients']:,} clients, with {never['share_of_examples']:.1%} of the examples, "
        f"never contributed: {unable['clients']:,} cannot, and "
        f"{found['always_left_out']['clients']:,} were left out whenever they were invited."
    )
    for group in found["by_speed"]:
        names = [name for name in ("test_accuracy", "test_loss") if name in group][:1]
        print(
            f"  {group['lowest_gflops']:.3g} to {group['highest_gflops']:.3g} GFLOPS: "
            f"{group['updates']:,} updates" + "".join(f", {n} {group[n]:.4f}" for n in names)
        )


def _is_known(value: float | None) -> bool:
    return value is not None and not math.isnan(value)


def _shown(name: str, value: float | None) -> str:
    """Formats a figure. A loss that is NaN has diverged, and any other NaN is undefined."""
    is_diverged = value is not None and "loss" in name
    return f"{value:.4f}" if _is_known(value) or is_diverged else "undefined"
