"""Reading and writing the YAML of study files."""

import re
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

_MAX_BYTES = 1_000_000
_MAX_ALIASES = 25


class _Loader(yaml.SafeLoader):
    """Reads 1e-3 as a number and 010 as ten, and rejects a repeated key."""

    _alias_count = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        # Nested aliases let a small file expand to billions of values.
        self._alias_count += self.check_event(yaml.AliasEvent)
        if self._alias_count > _MAX_ALIASES:
            raise ValueError(f"it has more than {_MAX_ALIASES} aliases")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value).lower() in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value).lower())
        return super().construct_mapping(node, deep)

    def construct_yaml_int(self, node: Any) -> int:
        return int(node.value.replace("_", ""))


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_yaml_int)
yaml.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$|^0\d+$"),
    list("-+.0123456789"),
    _Loader,
    _Dumper,
)


def parse_yaml(content: str | bytes, source: object) -> Any:
    """Return the value of YAML text, or of bytes in UTF-8 or UTF-16. `source` names it."""
    try:
        return yaml.load(content, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = re.sub(r'"<\w+ string>", ', "", str(error))
        raise ValueError(f"{source} is not valid YAML: {cause}") from None


def read_document(path: Path) -> dict[Any, Any]:
    """Return the mapping in a YAML file."""
    _check_size(path.stat().st_size, path)
    document = parse_yaml(path.read_bytes(), path)
    if not isinstance(document, dict):
        raise ValueError(f"{path} must hold keys and values, such as 'control:' and its settings")
    return document


def read_comments(path: Path) -> list[str]:
    """Return the comments of a valid YAML file, which are the text between its tokens."""
    text = yaml.reader.Reader(path.read_bytes()).buffer[:-1]
    tokens: list[Any] = list(yaml.scan(text, _Loader))
    gaps = (text[left.end_mark.index : right.start_mark.index] for left, right in pairwise(tokens))
    return [comment for gap in gaps for comment in re.findall(r"#[^\r\n]*", gap)]


def format_document(document: dict[str, Any], comments: list[str]) -> bytes:
    """Return the content of a file that `read_document` accepts, with `comments` at its start."""
    text = yaml.dump(
        document, Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True
    )
    content = "\n".join([*comments, text]).encode()
    _check_size(len(content), "the resolved configuration")
    return content


def _check_size(byte_count: int, source: object) -> None:
    if byte_count > _MAX_BYTES:
        raise ValueError(f"{source} is too large for a study: the limit is {_MAX_BYTES:,} bytes")
