import json
import types

import numpy as np
import pytest
import tensorflow as tf

import tff_fl
from tests.algorithms import problems as p
from tests.training.runs import files, run, small_data
from tff_fl.slicing import rules


def model_fn():
    first = p.layers.EinsumDense("ab,bc->ac", 8, "tanh", name="first")
    return p.classifier(p.chain(first, p.layers.Dense(8, "tanh", name="second")))


@pytest.mark.slow
@pytest.mark.parametrize("selection", ["random", "blocks"])
def test_a_run_from_before_a_rule_goes_on_with_the_cut_that_it_had(
    selection, tmp_path, tmp_path_factory, local, monkeypatch
):
    def build():
        return tff_fl.build_submodel_fed_avg(
            model_fn, keep=0.5, selection=selection, client_optimizer=p.sgd(0.1)
        )

    with monkeypatch.context() as then:
        then.delitem(rules._RULES, tf.keras.layers.EinsumDense)
        first = run(build(), small_data(), tmp_path, 2)
        unbroken = run(build(), small_data(), tmp_path_factory.mktemp("unbroken"), 4)
    record = json.loads((tmp_path / "run.json").read_text())
    del record["behaviour"], record["parameters"], record["provenance"]
    (tmp_path / "run.json").write_text(json.dumps(record))

    process, before = build(), files(tmp_path)
    again = run(process, small_data(), tmp_path, 2)
    for found, expected in zip(again.model.get_weights(), first.model.get_weights(), strict=True):
        np.testing.assert_array_equal(found, expected)
    methods = "initialize", "next", "get_model_weights"
    wrapped = types.SimpleNamespace(**{name: getattr(process, name) for name in methods})
    with pytest.raises(ValueError, match=r"keep=\{'second': 0.5\} gives its cut"):
        run(wrapped, small_data(), tmp_path, 3)
    assert files(tmp_path) == before
    *_, last = (run(process, small_data(), tmp_path, rounds) for rounds in (3, 4))
    for found, expected in zip(last.model.get_weights(), unbroken.model.get_weights(), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_a_selection_need_not_name_the_groups_that_once_stayed_whole():
    plan = tff_fl.plan_submodel(tff_fl.private_api.keras_parts(model_fn()).model, 0.5)
    chosen = plan.indices(3, selection=lambda context: {"second": [0, 2, 4, 6]})
    assert list(chosen["second"]) == [0, 2, 4, 6]
    assert list(chosen["first"]) == list(plan.indices(3)["first"])
    with pytest.raises(ValueError, match="must return a dict"):
        plan.indices(3, selection=lambda context: {"first": [0, 2, 4, 6]})
