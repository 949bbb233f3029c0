"""The key reference in the docs, made from the schema: `python -m launcher.config.reference PAGE...`."""

import ast
import inspect
import re
import sys
from dataclasses import is_dataclass
from itertools import pairwise
from pathlib import Path

from launcher.config.keys import SchemaKey, schema_keys
from launcher.config.values import describe

_BLOCK = re.compile(r"(<!-- keys: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def field_docs(section: type) -> dict[str, str]:
    """The string under each field of a schema class."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    assert isinstance(definition, ast.ClassDef)
    inherited = [field_docs(base) for base in section.__bases__ if is_dataclass(base)]
    docs = {name: text for found in inherited for name, text in found.items()}
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                docs[name] = " ".join(text.split())
    return docs


def refreshed(page: str) -> str:
    """`page` with each `<!-- keys: REGEX -->` block filled with the keys that match."""
    return _BLOCK.sub(lambda block: block[1] + _table(block[2]) + block[3], page)


def _table(pattern: str) -> str:
    rows = [_row(key) for name, key in schema_keys().items() if re.match(pattern, name)]
    return "\n".join(["| Key | Default | Takes | Meaning |", "|---|---|---|---|", *rows, ""])


def _row(key: SchemaKey) -> str:
    default = key.default
    shown = "null" if default is None else str(default).lower() if isinstance(default, bool) else str(default)
    shown = shown.replace("'", "").replace(", ", ",")
    cells = [f"`{key.name}`", f"`{shown}`", describe(key), field_docs(key.section)[key.field.name]]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        path.write_text(refreshed(path.read_text(encoding="utf-8")), encoding="utf-8")
