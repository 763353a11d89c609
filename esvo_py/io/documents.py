"""Reads the small text files that people edit: YAML, JSON, and OpenCV's dialects of YAML and XML."""

import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import yaml

from esvo_py.errors import EsvoError

MAX_DOCUMENT_BYTES = 256 << 10  # many times the largest calibration met; parsing it takes a second or two


class _Loader(yaml.SafeLoader):
    """Also takes `1e-5` as a number and OpenCV's tagged matrices as mappings, and refuses a repeated key."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._repeated = 0  # characters that the aliases so far stand for; aliases of aliases multiply
        self._lengths: dict[str, int] = {}  # of each finished anchor, with what its own aliases stand for

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()
        before = self._repeated
        node = super().compose_node(parent, index)
        if type(event) is yaml.AliasEvent:
            self._repeated += self._lengths.get(event.anchor or "", MAX_DOCUMENT_BYTES)  # unfinished: it holds itself
            if self._repeated >= MAX_DOCUMENT_BYTES:
                raise yaml.MarkedYAMLError(problem="aliases are nested too deeply", problem_mark=self.get_mark())
        elif node and event.anchor:
            self._lengths[event.anchor] = node.end_mark.index - node.start_mark.index + self._repeated - before
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)
_Loader.add_multi_constructor("tag:yaml.org,2002:opencv", lambda loader, _, node: loader.construct_mapping(node, True))


def read_document(path: Path, error_type: type[EsvoError]) -> dict[str, Any]:
    """The file's top-level mapping; empty for an empty file."""
    if not path.is_file():
        raise error_type(f"{path} is not a file; check the path")
    with path.open("rb") as file:
        return parse_document(file.read(MAX_DOCUMENT_BYTES + 1), path, error_type)


def parse_document(data: bytes, where: object, error_type: type[EsvoError]) -> dict[str, Any]:
    """The same from bytes. Messages name `where`."""
    if len(data) > MAX_DOCUMENT_BYTES:
        raise error_type(f"{where} is over {MAX_DOCUMENT_BYTES >> 10} KiB; expected a small YAML or JSON file")
    text = data.decode("utf-8-sig", errors="replace").expandtabs(2).replace("%YAML:", "#", 1)
    try:
        is_xml = text.lstrip().startswith(("<?xml", "<opencv_storage"))
        content = _from_xml(ElementTree.fromstring(text.lstrip())) if is_xml else yaml.load(text, _Loader)
    except ElementTree.ParseError as error:
        raise error_type(f"{where}: {error}; correct the XML") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise error_type(f"{where}, line {line}: {error.problem}; correct the YAML") from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError):
        raise error_type(f"{where} is not YAML or JSON text; save it as UTF-8") from None
    if not isinstance(content, dict | None):
        raise error_type(f"{where} does not hold `name: value` lines; check the file")
    return content or {}


def _from_xml(element: ElementTree.Element) -> Any:
    """As OpenCV's YAML would give it, but with the numbers as text."""
    if len(element):
        return {child.tag: _from_xml(child) for child in element}
    words = (element.text or "").split()
    return words[0] if len(words) == 1 else words
