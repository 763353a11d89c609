"""Reads the small text files that people edit: YAML, JSON and OpenCV's dialect of YAML."""

import re
from pathlib import Path
from typing import Any

import yaml

from esvo_py.errors import EsvoError

MAX_DOCUMENT_BYTES = 1 << 20
MAX_ALIASES = 16  # aliases of aliases multiply


class _Loader(yaml.SafeLoader):
    """Also takes `1e-5` as a number and OpenCV's tagged matrices as mappings, and refuses a repeated key."""

    aliases = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            self.aliases, alias = self.aliases + 1, self.peek_event()
            target = self.anchors.get(alias.anchor)
            if self.aliases > MAX_ALIASES or (target and target.end_mark is None):  # unfinished: it holds the alias
                raise yaml.MarkedYAMLError(problem="aliases are nested too deeply", problem_mark=alias.start_mark)
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)
_Loader.add_multi_constructor("tag:yaml.org,2002:opencv", lambda loader, _, node: loader.construct_mapping(node, True))


def read_document(path: Path, error_type: type[EsvoError]) -> dict[str, Any]:
    """The file's top-level mapping; empty for an empty file."""
    if not path.is_file():
        raise error_type(f"{path} is not a file; check the path")
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise error_type(f"{path} is over {MAX_DOCUMENT_BYTES >> 20} MiB; expected a small YAML or JSON file")
    text = path.read_text("utf-8-sig", errors="replace").expandtabs(2).replace("%YAML:", "#", 1)
    try:
        content = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise error_type(f"{path}, line {line}: {error.problem}; correct the YAML") from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError):
        raise error_type(f"{path} is not YAML or JSON text; save it as UTF-8") from None
    if not isinstance(content, dict | None):
        raise error_type(f"{path} does not hold `name: value` lines; check the file")
    return content or {}
