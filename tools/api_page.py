"""Write docs/api.md from the docstrings of the public names."""

import ast
import dataclasses
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path
from typing import Any

import fastvp

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"
#: The public names that no `__all__` lists.
OTHERS = [
    "fastvp.fit",
    "fastvp.models.base.VideoPredictor",
    "fastvp.models.stream.Stream",
    "fastvp.nn.norm.norm_act",
    "fastvp.data.open_dataset",
    "fastvp.training.step.TrainStep",
]
_SECTION = re.compile(
    r"^(Args|Attributes|Returns|Yields|Raises|Shapes?|Examples?):\n((?:(?: .*)?\n)*)", re.MULTILINE
)


def public_names() -> dict[str, dict[str, Any]]:
    """The public functions and classes by their full names, under the title of each part of the page."""
    parts = {
        package.__name__: [f"{package.__name__}.{name}" for name in package.__all__]
        for package in (fastvp, fastvp.ops, fastvp.nn)
    }
    return {
        title: {
            name: item
            for name in sorted(names, key=str.lower)
            if callable(item := pkgutil.resolve_name(name))
        }
        for title, names in (parts | {"Others": OTHERS}).items()
    }


def parameters(item: Any) -> list[str]:
    """The parameters of a function, a config or a class's `__init__`, with their defaults as the source has them."""
    if dataclasses.is_dataclass(item):
        return [
            field.name + ("" if field.default is dataclasses.MISSING else f"={field.default!r}")
            for field in dataclasses.fields(item)
            if field.init and not field.name.startswith("_")
        ]
    function = inspect.unwrap(item.__init__ if inspect.isclass(item) else item)
    if not getattr(function, "__module__", "").startswith("fastvp"):
        return []
    definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    for node in ast.walk(definition.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    words = re.split(r", (?![^()\[\]]*[)\]])", ast.unparse(definition.args))
    return [word for word in words if word not in ("", "self", "cls")]


def _escape(text: str) -> str:
    """Keeps Markdown from reading prose as emphasis or HTML. Code spans and indented lines stay as they are."""
    return re.sub(
        r"(`[^`]*`|^    .*)|([*<])", lambda found: found[1] or f"\\{found[2]}", text, flags=re.MULTILINE
    )


def _section(title: str, body: str) -> str:
    body = textwrap.dedent(body).strip()
    if title.startswith("Example"):
        return f"```pycon\n{body}\n```"
    if title not in ("Args", "Attributes", "Raises"):
        return f"**{title}:** {_escape(body)}"
    entries = [" ".join(entry.split()).partition(": ") for entry in re.split(r"\n(?=\S)", body)]
    return "\n".join([f"**{title}:**\n", *(f"- `{name}`: {_escape(text)}" for name, _, text in entries)])


def markdown(docstring: str) -> str:
    """A docstring in Google's style, as Markdown."""
    prose, *rest = _SECTION.split(inspect.cleandoc(docstring) + "\n")
    parts = [_escape(prose)]
    for title, body, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        parts += [_section(title, body), _escape(after)]
    return "\n\n".join(part.strip("\n") for part in parts if part.strip())


def _entry(name: str, item: Any) -> list[str]:
    call = textwrap.fill(f"{name}({', '.join(parameters(item))})", 110, subsequent_indent="    ")
    parts = [f"### `{name}`", f"```py\n{call}\n```", markdown(item.__doc__ or "")]
    for key, member in vars(item).items() if inspect.isclass(item) else ():
        member = getattr(member, "__func__", member)
        if inspect.isfunction(member) and member.__doc__ and (key == "__call__" or not key.startswith("_")):
            parts += [f"#### `{key}({', '.join(parameters(member))})`", markdown(member.__doc__)]
    return parts


def page() -> str:
    """What docs/api.md should hold."""
    parts = ["# API", "The public functions and classes. `make api` writes this page from their docstrings."]
    for title, items in public_names().items():
        parts += [f"## {title}", *(part for name, item in items.items() for part in _entry(name, item))]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
