"""All that defines a run: a preset, overridden by a YAML file and then by the command line."""

import json
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from fastvp.data import DataOptions
from fastvp.models.base import check_counts
from fastvp.models.presets import Config, configure
from fastvp.models.settings import overridden
from fastvp.runs.recipes import FAST, RECIPES, Recipe
from fastvp.runs.values import convert, read_yaml, setting_name

SECTIONS = ("model", "data")
#: What a run's own file holds beside its settings. It can serve as --config, and these are then passed over.
RECORDED = ("format", "source")
#: The preset of a run whose model is a module of the user's own.
CUSTOM = "custom"
_DATA_DEFAULTS = {"mmvp-local": DataOptions(scene_cuts=True)}


@dataclass(frozen=True)
class ClipShape:
    """All that training knows about a module of the user's own.

    Attributes:
        in_frames: the frames that it observes.
        out_frames: the frames that it predicts.
        channels: of a frame.
    """

    in_frames: int = 1
    out_frames: int = 1
    channels: int = 3

    def __post_init__(self) -> None:
        check_counts(self, 1, "in_frames", "out_frames", "channels")


@dataclass(frozen=True)
class Settings:
    """Everything that decides a run's result, but for the data itself.

    Attributes:
        preset: the name that gave the defaults, or `CUSTOM`.
        recipe: how to train.
        model: the model's config.
        data: how to read and split the data.
    """

    preset: str
    recipe: Recipe
    model: Config | ClipShape
    data: DataOptions

    @staticmethod
    def of(preset: str) -> "Settings":
        """A preset's defaults."""
        if preset == CUSTOM:
            return Settings(preset, Recipe(), ClipShape(), DataOptions())
        model = configure(preset)
        return Settings(preset, RECIPES[preset], model, _DATA_DEFAULTS.get(preset, DataOptions()))

    @property
    def horizon(self) -> int:
        """The frames that a training step predicts."""
        return self.recipe.rollout or int(self.model.out_frames or self.model.in_frames)

    def override(self, changes: dict[str, Any]) -> "Settings":
        """Apply settings by their flat names, such as `lr` and `model.width`."""
        groups: dict[str, dict[str, Any]] = {section: {} for section in ("", *SECTIONS)}
        for name, value in changes.items():
            section, _, rest = name.partition(".")
            if rest and section in SECTIONS:
                groups[section][rest] = value
            else:
                groups[""][name] = value
        if str(preset := groups[""].pop("preset", self.preset)).lower() != self.preset:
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

    def check_names(self, changes: dict[str, Any]) -> None:
        """Refuse any name that is no setting, with the nearest that is."""
        self.override({name: value for name, value in changes.items() if name not in self.flat()})

    def nested(self) -> dict[str, Any]:
        """Plain data, laid out as in a YAML file."""
        parts = {"preset": self.preset, **asdict(self.recipe), "model": asdict(self.model)}
        parts["size"] = self.recipe.size or "native"
        return json.loads(json.dumps(parts | {"data": asdict(self.data)}))

    def flat(self) -> dict[str, Any]:
        """Plain data, by the names that `override` takes."""
        return flatten(self.nested())

    def memory_advice(self) -> str:
        """What to change when training does not fit."""
        recipe, remedies = self.recipe, []
        if not getattr(self.model, "recompute", True):
            remedies.append("add --recompute")
        if recipe.accumulate < recipe.batch_size:
            remedies.append(f"raise --accumulate (now {recipe.accumulate}, at most {recipe.batch_size})")
            remedies.append(f"lower --batch-size (now {recipe.batch_size})")
        name, size = ("--crop", recipe.crop) if recipe.crop else ("--size", recipe.size)
        remedies.append(f"lower {name} (now {size[0]}x{size[1]})" if size else "set --crop or --size")
        if recipe.rollout:
            remedies.append(f"lower --rollout (now {recipe.rollout})")
        return f"To use less: {', or '.join(remedies)}"


def _add(changes: dict[str, Any], name: str, value: Any) -> None:
    if name in changes:
        raise ValueError(f"{name} is set twice")
    changes[name] = value


def flatten(nested: dict[str, Any]) -> dict[str, Any]:
    """The settings of a YAML file by their flat names, such as `model.width`."""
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


def typed_settings(assignments: list[str], options: dict[str, Any]) -> dict[str, Any]:
    """The settings of a command line: its NAME=VALUE texts, and those of its options that are not None."""
    typed = {name: value for name, value in options.items() if value is not None}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise ValueError(f"--set takes NAME=VALUE, such as model.width=16; got {assignment!r}")
        _add(typed, setting_name(name), value)
    return typed


def dotted_names(keywords: dict[str, Any]) -> dict[str, Any]:
    """Flat names for `fit`'s keywords, where `split` stands for `data.split`, and `channels` for `model.channels`."""
    reading = {field.name: keywords[field.name] for field in fields(DataOptions) if field.name in keywords}
    if reading.get("scale"):  # only a field has one
        reading["standardise"] = True
    options = DataOptions(**reading)
    changes = {f"data.{name}": getattr(options, name) for name in reading}
    shape = [field.name for field in fields(ClipShape)]
    for name, value in keywords.items():
        if name not in reading:
            _add(changes, f"model.{name}" if name in shape else name, value)
    return changes


def gather(config: Path | None, typed: dict[str, Any], fast_for: str | None = None) -> dict[str, Any]:
    """All changes to a preset, each going over the one before.

    Args:
        config: a YAML file, which comes first.
        fast_for: a preset, to take the faster recipe next. One that trains with Muon has it already.
        typed: settings by their flat names, which come last.
    """
    if typed.get("steps") is not None and "epochs" in typed:
        raise ValueError("give steps or epochs, not both")
    changes = flatten(read_yaml(config)) if config else {}
    if "epochs" in typed:
        changes.pop("steps", None)
    if fast_for and Settings.of(fast_for).recipe.optimizer != "muon":
        changes |= FAST
    return changes | typed
