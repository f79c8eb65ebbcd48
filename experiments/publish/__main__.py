"""Makes docs/results.md, its figures and the baselines' Status lines from experiments/results/.

It first adds to those tables what it is given: runs of baselines, and the sweeps that tuned them,
whose folders have the baseline's name.

Examples:
  python -m experiments.publish
  python -m experiments.publish runs/mcmahan_2nn_iid runs/tuning/mcmahan_2nn_iid
"""

import re
from collections.abc import Sequence
from pathlib import Path

from tff_fl._internal import durable

from ..flags.command import run_command
from ..flags.options import Options
from ..reports import plots
from . import by_size
from .page import ROOT, experiments_of, families, has_curves, page
from .tables import Results


def publish(options: Options) -> None:
    results, figures = Results(ROOT / "experiments" / "results"), ROOT / "docs" / "figures"
    for path in options.positional:
        results.add(Path(path).expanduser().resolve())
    durable.write_text(ROOT / "docs" / "results.md", page(results))
    figures.mkdir(exist_ok=True)
    by_family = {}
    for family, outcomes in families(results).items():
        experiments = by_family[family] = experiments_of(outcomes)
        if has_curves(outcomes):
            costs = plots.cost_panels(experiments)
            panels = costs if "memory" in costs else plots.panels_for(experiments)
            plots.draw([figures / f"results_{family}.png"], experiments, list(panels.values()))
        for outcome in outcomes:
            path, status = outcome.baseline.path, f"# Status: {outcome.status()}"
            durable.write_text(path, re.sub("# Status: .*", status, path.read_text("utf-8")))
    by_size.draw(figures / "keys_by_bytes.png", by_family)
    print("docs/results.md is current.")


def main(arguments: Sequence[str] | None = None) -> None:
    run_command(publish, __doc__, {}, arguments, takes_paths=True)


if __name__ == "__main__":
    main()
