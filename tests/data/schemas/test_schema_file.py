import json

import pytest

from experiments.tasks.outputs import write_draft
from tff_fl import data
from tff_fl.data import Schema


def test_a_hand_written_file_is_read_and_written_with_a_line_for_each_column(tmp_path):
    path = tmp_path / "schema.json"
    features = ["größe", {"name": "ward", "categories": ["a", 7]}]
    content = {"classes": [0, 1.0], "features": features, "decimal": None}
    path.write_text("\ufeff" + json.dumps(content), "utf-8")
    schema = Schema.read(path)
    assert schema.classes == ("0", "1") and schema.features[1].categories == ("a", "7")
    schema.write(path)
    assert Schema.read(path) == schema and not schema.public
    assert '    {"name": "größe"},' in path.read_text("utf-8").splitlines()


@pytest.mark.parametrize(
    ("text", "fragments"),
    [
        ('{"clases": [0, 1]}', ["'clases'", "write 'classes'"]),
        ('{"classes": "a,b"}', ["classes must be a list"]),
        ('{"classes": ["a", "a"]}', ["'a' more than once"]),
        ('{"classes": ["a"]}', ["at least two"]),
        ('{"public": "false"}', ["true or false"]),
        ('{"public": false, "public": true}', ["'public' more than once"]),
        ('{"features": [{"name": "a", "mean": 1}]}', ["'a'", "both or neither"]),
        ('{"features": [{"name": "a", "mean": 1, "std": 0}]}', ["'a'", "above 0"]),
        ('{"features": [{"name": "a", "mean": "1,5", "std": 1}]}', ["'a'", "finite number"]),
        ('{"features": [{"name": "a", "mean": NaN, "std": 1}]}', ["finite number"]),
        ('{"features": [{"name": "a", "sd": 1}]}', ["'sd'", "write 'std'"]),
        ('{"features": [{"name": "a", "categories": [1, 2], "mean": 0, "std": 1}]}', ["each"]),
        ('{"features": ["a", {"mean": 0, "std": 1}]}', ["all or none"]),
        ('{"features": [{"mean": 0, "std": 1}], "scale_features": false}', ["remove one"]),
        ('{"task": "regression", "classes": [0, 1]}', ["no classes"]),
        ('{"pixel_range": [0, 255]}', ["'0-255', '0-1', 'any'"]),
        ('{"blank": true}', ["one of 0, 1"]),
        ('{"format": 2}', ["format 2", "upgrade"]),
        ('{\n\n"classes": [0, 1],}', ["line 3", "no comma after"]),
        pytest.param('{"pixel_limits": [0, 1' + "0" * 400 + "]}", ["finite number"], id="huge"),
        ("[0, 1]", ["no schema"]),
    ],
)
def test_a_mistake_is_named(text, fragments, tmp_path, refused):
    (tmp_path / "mine.json").write_text(text)
    with refused("mine.json", *fragments):
        Schema.read(tmp_path / "mine.json")


def test_a_path_without_a_schema_is_refused(tmp_path, refused):
    with refused("does not exist"):
        data.load("digits", schema=tmp_path / "absent.json")
    with refused("neither schema.json nor run.json"):
        data.load("digits", schema=tmp_path)


def test_a_draft_is_not_public_and_overwrites_nothing(tmp_path, capsys, refused):
    found = data.from_arrays([[0.5], [1.5]] * 5, [0, 1] * 5)
    write_draft(found, tmp_path / "draft.json")
    assert Schema.read(tmp_path / "draft.json") == found.schema and not found.schema.public
    assert "measured on this data" in capsys.readouterr().out
    with refused("never overwritten"):
        write_draft(found, tmp_path / "draft.json")
