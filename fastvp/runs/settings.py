"""All that defines a run: a preset, overridden by a YAML file and then by the command line."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from fastvp.data import DataOptions
from fastvp.models.presets import Config, configure
from fastvp.models.settings import overridden
from fastvp.runs.recipes import RECIPES, Recipe
from fastvp.runs.values import convert, read_yaml, setting_name

SECTIONS = ("model", "data")
#: What a run's own file holds beside its settings. It can serve as --config, and these are then passed over.
RECORDED = ("format", "source")


@dataclass(frozen=True)
class Settings:
    preset: str
    recipe: Recipe
    model: Config
    data: DataOptions

    @staticmethod
    def of(preset: str) -> "Settings":
        model = configure(preset)
        return Settings(preset, RECIPES[preset], model, DataOptions())

    def override(self, changes: dict[str, Any]) -> "Settings":
        """Apply settings by their flat names, such as `lr` and `model.width`."""
        groups: dict[str, dict[str, Any]] = {section: {} for section in ("", *SECTIONS)}
        for name, value in changes.items():
            section, _, rest = name.partition(".")
            if rest and section in SECTIONS:
                groups[section][rest] = value
            else:
                groups[""][name] = value
        if (preset := groups[""].pop("preset", self.preset)) != self.preset:
            raise ValueError(f"these settings are for the preset {preset!r}, not {self.preset}")
        recipe = convert(Recipe, groups[""], others=self.flat())
        if "epochs" in recipe:
            recipe.setdefault("steps", None)
        return Settings(
            self.preset,
            replace(self.recipe, **recipe),
            overridden(self.model, **convert(type(self.model), groups["model"], "model.")),
            replace(self.data, **convert(DataOptions, groups["data"], "data.")),
        )

    def nested(self) -> dict[str, Any]:
        """Plain data, laid out as in a YAML file."""
        parts = {"preset": self.preset, **asdict(self.recipe), "model": asdict(self.model)}
        return json.loads(json.dumps(parts | {"data": asdict(self.data)}))

    def flat(self) -> dict[str, Any]:
        return flatten(self.nested())

    def memory_advice(self) -> str:
        """What to change when training does not fit."""
        recipe, remedies = self.recipe, []
        if not getattr(self.model, "recompute", True):
            remedies.append("add --recompute")
        if recipe.accumulate < recipe.batch_size:
            remedies.append(f"raise --accumulate (now {recipe.accumulate}, at most {recipe.batch_size})")
            remedies.append(f"lower --batch-size (now {recipe.batch_size})")
        remedies.append(f"lower --size (now {recipe.size[0]}x{recipe.size[1]})")
        return f"To use less: {', or '.join(remedies)}"


def _add(changes: dict[str, Any], name: str, value: Any) -> None:
    if name in changes:
        raise ValueError(f"{name} is set twice")
    changes[name] = value


def flatten(nested: dict[str, Any]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for name, value in nested.items():
        if name in SECTIONS:
            if not isinstance(value or {}, dict):
                raise ValueError(f"{name} is a section, with its settings indented under it; got {value!r}")
            for key, inner in (value or {}).items():
                _add(changes, f"{name}.{key}", inner)
        elif name not in RECORDED:
            _add(changes, name, value)
    return changes


def gather(config: Path | None, assignments: list[str], options: dict[str, Any]) -> dict[str, Any]:
    """The changes from a YAML file, and over them those from NAME=VALUE texts and the options given."""
    typed = {name: value for name, value in options.items() if value is not None}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise ValueError(f"--set takes NAME=VALUE, such as model.width=16; got {assignment!r}")
        _add(typed, setting_name(name), value)
    if "steps" in typed and "epochs" in typed:
        raise ValueError("give steps or epochs, not both")
    changes = flatten(read_yaml(config)) if config else {}
    if "epochs" in typed:
        changes.pop("steps", None)
    return changes | typed
