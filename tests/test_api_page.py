import re

import pytest

from tools import api_page

ITEMS = {name: item for items in api_page.public_names().values() for name, item in items.items()}


def test_the_page_is_current():
    assert api_page.PAGE.read_text(encoding="utf-8") == api_page.page(), "run make api"


@pytest.mark.parametrize("name", ITEMS)
def test_a_public_name_documents_each_argument(name):
    docstring = ITEMS[name].__doc__
    assert docstring
    names = [
        name for word in api_page.parameters(ITEMS[name]) if (name := word.partition("=")[0].strip("*/"))
    ]
    described = re.split(r"\b(?:Args|Attributes):\n", docstring, maxsplit=1)[1:] or [""]
    assert [name for name in names if not re.search(rf"\b{name}\b", described[0])] == []


def test_a_docstring_becomes_markdown():
    docstring = """Adds a * b < `c * d`.

    Args:
        a: One
            line.
        *rest: More.

    Example:
        >>> 2 * 3
    """
    assert api_page.markdown(docstring).split("\n\n") == [
        r"Adds a \* b \< `c * d`.",
        "**Args:**",
        "- `a`: One line.\n- `*rest`: More.",
        "```pycon\n>>> 2 * 3\n```",
    ]
