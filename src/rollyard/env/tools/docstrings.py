"""Splitting a tool's docstring into the text about each parameter, and everything else.

`docstring_parser` drops the text that it has no place for. So it is given only the lists of parameters, and the rest of
the docstring is kept as it was written.
"""

import re
from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import docstring_parser
from docstring_parser import DocstringStyle

_TITLE = r"(?:(?:Keyword|Other) )?(?:Args|Arguments|Parameters|Params)|Kwargs"
_INDENTED_LINES = r"(?:\n*[ \t]+\S.*\n)"
_NUMPY_ENTRY = rf"\n*[*\w]+(?:, *[*\w]+)*(?: *:.*)?\n(?!---){_INDENTED_LINES}*"
_FIELD = r"\n*{0}(?:param|parameter|arg|argument|key|keyword|kwarg|type) .*\n(?:[^\s{0}].*\n|{1})*"
_PARAMETER_LISTS = [
    (DocstringStyle.GOOGLE, "Args:\n", rf"^(?:{_TITLE}): *\n(?P<entries>{_INDENTED_LINES}+)"),
    (DocstringStyle.NUMPYDOC, "Parameters\n----------\n", rf"^(?:{_TITLE}) *\n-+ *\n(?P<entries>(?:{_NUMPY_ENTRY})+)"),
    (DocstringStyle.REST, "", rf"^(?=:)(?P<entries>(?:{_FIELD.format(':', _INDENTED_LINES)})+)"),
    (DocstringStyle.EPYDOC, "", rf"^(?=@)(?P<entries>(?:{_FIELD.format('@', _INDENTED_LINES)})+)"),
]
"""For each style: the title that its parser knows, and the pattern of a list of parameters."""


class ParameterText(NamedTuple):
    """What a docstring says about one parameter. Either part may be empty."""

    type_name: str
    description: str


def split_docstring(docstring: str, names: Collection[str]) -> tuple[str, dict[str, ParameterText]]:
    """A docstring without its entries for the named parameters, and those entries. It must be dedented already."""
    texts: dict[str, ParameterText] = {}

    def take_entries(style: DocstringStyle, title: str, match: re.Match[str]) -> str:
        try:
            entries = docstring_parser.parse(f"\n{title}{match['entries']}", style).params
        except docstring_parser.ParseError:
            return match[0]
        others = []
        for entry in entries:
            text = ParameterText(entry.type_name or "", entry.description or "")
            entry_names = [name.strip(" *\\") for name in entry.arg_name.split(",")]
            if all(name in names and name not in texts for name in entry_names):
                texts.update(dict.fromkeys(entry_names, text))
            else:
                others.append(": ".join(filter(None, [entry.arg_name, *text])) + "\n")
        return "".join(others)

    rest = f"{docstring}\n"
    for style, title, pattern in _PARAMETER_LISTS:
        rest = re.sub(pattern, partial(take_entries, style, title), rest, flags=re.MULTILINE)
    return re.sub(r"\n{3,}", "\n\n", rest).strip(), texts
