"""Reads models.toml, whose first lines give its form."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Settings = dict[str, Any]


@dataclass
class Row:
    name: str
    # Settings for any configuration that has a field of that name.
    common: Settings
    # The row's own settings.
    own: Settings
    # Changes to the saved config.json.
    published: Settings
    # Keys to take out of it.
    unpublished: list[str]
    # Replacements in the names of the saved tensors.
    renamed: dict[str, str]
    # The ends of the names of saved tensors whose last two axes swap.
    transposed: list[str]

    @property
    def model_class(self) -> str:
        return self.name.partition("-")[0]


def read(names: list[str]) -> list[Row]:
    """Return the rows of these names, or all if there are none."""
    tables = tomllib.loads(Path(__file__).with_name("models.toml").read_text())
    common = tables.pop("common")
    if unknown := set(names) - set(tables):
        raise SystemExit(f"models.toml has no row for {', '.join(sorted(unknown))}")
    rows = []
    for name in names or tables:
        own = dict(tables[name])
        without = own.pop("without", [])
        row = Row(
            name=name,
            common={key: common[key] for key in common if key not in without},
            published=own.pop("published", {}),
            unpublished=own.pop("unpublished", []),
            renamed=own.pop("renamed", {}),
            transposed=own.pop("transposed", []),
            own=own,
        )
        rows.append(row)
    return rows
