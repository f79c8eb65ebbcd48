"""What the converter found out about a folder's arrays, so that no run has to."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

from tff_fl.data import files

NAME = "tff_fl_data.json"
FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Manifest:
    arrays: dict[str, dict[str, Any]]  # By name: `modified` in seconds, `sample` and `sha256`.
    survey: dict[str, Any]  # As in `Pool`, like the next three.
    feature_names: list[str] | None
    notes: list[str]
    settings: dict[str, Any]
    options: dict[str, Any]  # Those behind `settings`, as they were spelt.

    def write(self, folder: Path) -> None:
        content = {"format": FORMAT, **dataclasses.asdict(self)}
        text = json.dumps(content | {"checksum": _checksum(content)}, indent=1)
        (folder / NAME).write_text(text + "\n", "utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / NAME
        damaged = f"{path} is damaged or was edited; copy it again, or convert the source again."
        try:
            content = json.loads(files.read_text(path))
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(damaged) from error
        if not isinstance(content, dict):
            raise ValueError(damaged)
        if isinstance(version := content.get("format"), int) and version > FORMAT:
            raise ValueError(
                f"{folder} has format {version}, and this release reads format {FORMAT}; "
                "upgrade tff_fl, or convert the source again."
            )
        checksum = content.pop("checksum", None)
        if checksum != _checksum(content):
            raise ValueError(damaged)
        return cls(**{field.name: content[field.name] for field in dataclasses.fields(cls)})


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
