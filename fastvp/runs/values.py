"""Settings as people type them: all are read as text, then converted to the type that their field has."""

import difflib
import re
import types
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)
_NOTHING = ("", "~", "null", "none")
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a single value"}


def setting_name(key: str) -> str:
    """`batch-size`, as the command line has it, is `batch_size`."""
    return key.strip().lower().replace("-", "_")


class _Loader(yaml.BaseLoader):
    """Builds only text, lists and mappings, so YAML's guesses (1e-3 is text, 010 is 8) play no part."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = {}
        for key, value in node.value:
            name = setting_name(self.construct_scalar(key))
            if name in mapping:
                raise yaml.MarkedYAMLError(problem=f"{name} is set twice", problem_mark=key.start_mark)
            mapping[name] = self.construct_object(value, deep)
        return mapping


def read_yaml(path: Path) -> dict[str, Any]:
    """The settings in a file, as text, lists and mappings."""
    with path.open("rb") as file:
        try:
            content = yaml.load(file, _Loader)
        except (yaml.YAMLError, RecursionError) as error:
            raise ValueError(f"{path} can't be read: {' '.join(str(error).split())}") from None
    if not content:
        raise ValueError(f"{path} is empty: it holds no setting, such as `lr: 1e-3`")
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold settings, one to a line, such as `lr: 1e-3`")
    return content


def parse_size(value: Any, name: str = "size") -> tuple[int, int]:
    """(H, W) from "HxW", a pair, or one side of a square."""
    text = "x".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    match = re.fullmatch(r"(\d+)(?:\s*[x,*\u00d7]\s*(\d+))?", text.strip(" ()[]").lower())
    if not match or min(size := (int(match[1]), int(match[2] or match[1]))) < 1:
        raise ValueError(f"{name} must be HxW in pixels, such as 480x720; got {text!r}")
    return size


def _convert(name: str, value: Any, kind: Any) -> Any:
    if isinstance(kind, types.UnionType) or typing.get_origin(kind) is typing.Union:  # X | None
        words = ("native",) if name == "size" else _NOTHING
        nothing = value is None or (isinstance(value, str) and value.strip().lower() in words)
        return None if nothing else _convert(name, value, typing.get_args(kind)[0])
    if name in ("size", "crop"):
        return parse_size(value, name)
    if typing.get_origin(kind) is tuple:
        items = value if isinstance(value, list | tuple) else re.findall(r"[^\s,()\[\]'\"]+", str(value))
        return tuple(_convert(name, item, typing.get_args(kind)[0]) for item in items)
    if isinstance(value, list | dict):
        raise ValueError(f"{name} must be {_KINDS[kind]}; got a {type(value).__name__}")
    text = str(value).strip()
    try:
        if kind is bool:
            return _BOOLEANS[text.lower()]
        if kind is int and "e" in text.lower() and float(text).is_integer():  # 1e5 steps
            return int(float(text))
        if kind is str and name.startswith("model."):  # a model's only texts are the names of choices
            return text.lower()
        return kind(text)
    except (KeyError, ValueError):
        raise ValueError(f"{name} must be {_KINDS[kind]}; got {value!r}") from None


def convert(cls: type, given: dict[str, Any], prefix: str = "", others: Iterable[str] = ()) -> dict[str, Any]:
    """Values for the fields of a dataclass. For an unknown name, `others` are suggested too."""
    kinds = typing.get_type_hints(cls)
    for name in given.keys() - kinds.keys():
        known = [prefix + field for field in kinds]
        close = [other for other in others if other.endswith(f".{name}")]
        close = close or difflib.get_close_matches(prefix + name, [*known, *others], 1)
        hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(known)}"
        raise ValueError(f"unknown setting {prefix + name!r}; {hint}")
    return {name: _convert(prefix + name, value, kinds[name]) for name, value in given.items()}
