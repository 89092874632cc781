"""Reads a YAML or JSON file into plain data."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from fourier_act.curves.limits import MEBIBYTE, TOO_DEEP, check_extent, parse_json, read_at_most

_MAX_JSON, _MAX_YAML = 16 * MEBIBYTE, MEBIBYTE  # YAML's parser is far slower.


class _Loader(yaml.SafeLoader):
    """Safe YAML, which refuses a repeated key where PyYAML would keep the last one."""

    def construct_document(self, node: yaml.Node) -> Any:
        check_extent(node, _children)  # before merge keys copy what aliases share
        return super().construct_document(node)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen: set[Hashable] = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.tag.endswith(":merge"):
                continue
            if (key.tag, key.value) in seen:
                line = key.start_mark.line + 1
                raise ValueError(f"{key.value} is given a second time on line {line}")
            seen.add((key.tag, key.value))
        return node


def _children(node: yaml.Node) -> Iterable[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return chain.from_iterable(node.value)
    return node.value if isinstance(node, yaml.SequenceNode) else ()


# PyYAML follows YAML 1.1, in which 1e-3, 1.0e3 and -.5 are strings.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)[eE][-+]?\d+|\.\d+)$"),
    list("-+.0123456789"),
)


def _as_people_mean(loader: _Loader, node: yaml.ScalarNode) -> object:
    """In YAML 1.1, 010 is eight and 1:30 is ninety. Here, as in 1.2, they are ten and a string."""
    if ":" in node.value:
        return node.value
    if re.fullmatch(r"[-+]?\d+", node.value):
        return int(node.value)
    return yaml.SafeLoader.yaml_constructors[node.tag](loader, node)


_Loader.add_constructor("tag:yaml.org,2002:int", _as_people_mean)
_Loader.add_constructor("tag:yaml.org,2002:float", _as_people_mean)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{key} is given {count} times")
    return dict(pairs)


def _parse_yaml(content: bytes) -> object:
    """Given bytes, the parser works out the encoding and drops a byte order mark."""
    try:
        return yaml.load(content, _Loader)
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from error
    except RecursionError:
        raise ValueError(TOO_DEEP) from None


def read(path: Path) -> dict[str, Any]:
    is_json = path.suffix.lower() == ".json"
    with path.open("rb") as file:
        content = read_at_most(file, _MAX_JSON if is_json else _MAX_YAML)
    config = parse_json(content, _without_repeats) if is_json else _parse_yaml(content)
    if not isinstance(config, dict):
        found = "nothing" if config is None else f"a {type(config).__name__}"
        raise ValueError(f"the file must hold a mapping of fields to values, and holds {found}")
    return config
