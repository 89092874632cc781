"""Splits the text of a PTX module into functions, variables and statements."""

import re
from typing import NamedTuple

_IGNORED = re.compile(r"//.*|\.(?:loc|file)\s.*")  # These end with their line, not with a `;`.
_FUNCTION = re.compile(
    r"\.(?P<kind>entry|func)\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>[\w$]+)\s*"
    r"\((?P<parameters>[^)]*)\)(?P<directives>[^{;]*)\{"
)
_MODULE_VARIABLE = re.compile(r"\.(?:global|const|shared)\s+\.[^;(),]*(?:=[^;]*)?;")
_VARIABLE = re.compile(
    r"\s*\.(?P<space>\w+)\s+(?:\.align\s+(?P<alignment>\d+)\s+)?\.[busf](?P<bits>\d+)\s+"
    r"(?:\.ptr\s+(?:\.global\s+)?\.align\s+\d+\s+)?(?P<name>[\w$]+)\s*(?:\[(?P<length>\d*)\])?"
    r"\s*(?:=\s*\{?(?P<values>[-\d\s,]*)\}?)?\s*;?"
)
_STATEMENT = re.compile(r"\s*([{}]|[\w$]+:(?!:)|[^;]+;)")


class Unsupported(Exception):
    """The PTX has something whose meaning the interpreter does not know."""


class Variable(NamedTuple):
    space: str
    name: str
    alignment: int
    size: int  # 0 for the shared memory whose size a launch chooses
    initial: bytes

    @classmethod
    def parse(cls, text):
        if not (match := _VARIABLE.fullmatch(text)):
            raise Unsupported(f"the declaration {text.strip()}")
        width = int(match["bits"]) // 8
        length = 1 if match["length"] is None else int(match["length"] or 0)
        values = match["values"].split(",") if match["values"] else []
        initial = b"".join((int(value) % 256**width).to_bytes(width, "little") for value in values)
        alignment = int(match["alignment"] or width)
        return cls(match["space"], match["name"], alignment, width * length, initial)


class Function(NamedTuple):
    results: list[Variable]
    parameters: list[Variable]
    directives: str
    statements: list[str]  # braces, labels with their `:`, and all else with its `;`


class Module:
    """A library's modules have megabytes of text, so a function is parsed only when it is used."""

    def __init__(self, text):
        self._text = _IGNORED.sub("", text)
        self._headers = {match["name"]: match for match in _FUNCTION.finditer(self._text)}
        self.entries = [name for name, match in self._headers.items() if match["kind"] == "entry"]
        variables = map(Variable.parse, _MODULE_VARIABLE.findall(self._text))
        self.variables = {variable.name: variable for variable in variables}

    def function(self, name):
        if not (header := self._headers.get(name)):
            raise Unsupported(f"a call of {name}, which the module does not define")
        results, parameters = (
            [Variable.parse(each) for each in (header[part] or "").split(",") if each.strip()]
            for part in ("results", "parameters")
        )
        return Function(results, parameters, header["directives"], self._body(header.end()))

    def _body(self, start):
        statements, depth = [], 0
        for match in _STATEMENT.finditer(self._text, start):
            statement = match[1]
            depth += (statement == "{") - (statement == "}")
            if depth < 0:
                return statements
            statements.append(statement)
        raise Unsupported("a function with no end")
