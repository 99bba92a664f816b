"""Writes docs/client.md from the docstrings of the blocking client and of the model.

It reads source and imports nothing, so it sees freshly generated code. A field with no docstring
gets the comment of the same field in proto/, by way of the generated type stubs.
"""

import ast
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

_CLIENTS = {
    "Client": "client",
    "Sandbox": "sandbox",
    "Files": "files",
    "Workspace": "files",
    "Process": "process",
    "Session": "session",
    "Changes": "changes",
}
_PARTS = {"Administration": "administration"}
"""These base classes are not public, so their methods are listed as their subclass's."""
_MODEL_MODULES = (
    "status",
    "plan",
    "sessions",
    "files",
    "snapshots",
    "changes",
    "governance",
    "images",
    "usage",
)
_NOT_RETURNED = ("AuditFilter",)
_WIDTH = 100

Comments = dict[str, str]


def write(checkout: Path, output: Path) -> None:
    package, generated = checkout / "nodeagent", output / "nodeagent"
    clients = [
        _client_class(generated / f"client/blocking/{module}.py", name)
        for name, module in _CLIENTS.items()
    ]
    comments = _proto_comments(generated / "v1")
    results = [_data_type("nodeagent", _classes(package / "client/results.py")["Result"], comments)]
    results += (
        _data_type(f"nodeagent.model.{module}", each, comments)
        for module in _MODEL_MODULES
        for name, each in _classes(package / f"model/{module}.py").items()
        if name not in _NOT_RETURNED
    )
    tls = _data_type("nodeagent", _classes(package / "client/tls.py")["Tls"], comments)
    sections = {
        "clients": [*clients, tls],
        "results": results,
        "errors": [_errors(_classes(package / "model/errors.py"))],
    }
    page = (checkout / "codegen/client_reference.md").read_text()
    for name, parts in sections.items():
        page = page.replace(f"{{{name}}}", "\n\n".join(parts))
    (output / "docs").mkdir(exist_ok=True)
    (output / "docs/client.md").write_text(page)


def _classes(path: Path) -> dict[str, ast.ClassDef]:
    body = ast.parse(path.read_text()).body
    found = (each for each in body if isinstance(each, ast.ClassDef))
    return {each.name: each for each in found if not each.name.startswith("_")}


def _docstring(node: ast.ClassDef | ast.FunctionDef) -> str:
    if not (text := ast.get_docstring(node)):
        raise SystemExit(f"{node.name} is in the client's reference, so it needs a docstring")
    return text


def _client_class(path: Path, name: str) -> str:
    kind, source = _classes(path)[name], path.read_text()
    parts = [f"### {kind.name}", _docstring(kind), *_methods(name, kind, source)]
    for base in (each for each in map(ast.unparse, kind.bases) if each in _PARTS):
        part = path.with_stem(_PARTS[base])
        parts += _methods(name, _classes(part)[base], part.read_text())
    return "\n\n".join(parts)


def _methods(name: str, kind: ast.ClassDef, source: str) -> list[str]:
    parts = []
    for method in (each for each in kind.body if isinstance(each, ast.FunctionDef)):
        if method.name == "__init__" and ast.get_docstring(method):
            parts += [_signature(kind.name, method, source), _docstring(method)]
        elif not method.name.startswith("_"):
            heading = f"#### {name}.{method.name}"
            parts += [heading, _signature(method.name, method, source), _docstring(method)]
    return parts


def _signature(name: str, method: ast.FunctionDef, source: str) -> str:
    def parameter(argument: ast.arg, default: ast.expr | None) -> str:
        text = ast.unparse(argument).replace(" | FoundNode", "")  # Only the command line has one.
        return f"{text} = {ast.get_source_segment(source, default)}" if default else text

    given = method.args
    defaults = [None] * (len(given.args) - len(given.defaults)) + [*given.defaults]
    parameters = [*map(parameter, given.args, defaults)][1:]
    if given.kwonlyargs:
        parameters += ["*", *map(parameter, given.kwonlyargs, given.kw_defaults)]
    returns = f" -> {ast.unparse(method.returns)}" if method.returns else ""
    returns = "" if method.name == "__init__" else returns
    text = f"{name}({', '.join(parameters)}){returns}"
    if len(text) > _WIDTH:
        text = f"{name}(\n" + "".join(f"    {each},\n" for each in parameters) + f"){returns}"
    return f"```text\n{text}\n```"


def _assignments(body: list[ast.stmt]) -> Iterator[tuple[str, ast.expr, str]]:
    """Yields each name that is set, its type or else its value, and the docstring after it."""
    for statement, after in itertools.pairwise([*body, None]):
        match after:
            case ast.Expr(ast.Constant(str(text))):
                comment = text
            case _:
                comment = ""
        match statement:
            case ast.AnnAssign(ast.Name(name), shown) | ast.Assign([ast.Name(name)], shown):
                yield name, shown, comment


def _proto_comments(stubs: Path) -> Comments:
    """Maps `Message.field` and `ENUM_VALUE` to their comments."""
    comments: Comments = {}
    for path in sorted(stubs.glob("*_pb2.pyi")):
        body = ast.parse(path.read_text()).body
        comments |= {name: comment for name, _, comment in _assignments(body)}
        for message in _classes(path).values():
            for name, _, comment in _assignments(message.body):
                comments[f"{message.name}.{name}"] = comment
            for getter in (each for each in message.body if isinstance(each, ast.FunctionDef)):
                comments[f"{message.name}.{getter.name}"] = ast.get_docstring(getter) or ""
    return comments


def _data_type(module: str, kind: ast.ClassDef, comments: Comments) -> str:
    members = [*_assignments(kind.body)]
    if "OpenEnum" in map(ast.unparse, kind.bases):
        prefix = re.sub("(?<!^)(?=[A-Z])", "_", kind.name).upper() + "_"
        rows = [["Member", "Value", "Notes"]] + [
            [f"`{name}`", f"`{ast.literal_eval(text)}`", own or comments.get(prefix + name, "")]
            for name, text, own in members
            if name != "UNKNOWN"
        ]
    else:
        rows = [["Field", "Type", "Notes"]] + [
            [f"`{name}`", f"`{ast.unparse(hint)}`", own or comments.get(f"{kind.name}.{name}", "")]
            for name, hint, own in members
        ]
        rows += (
            [f"`{each.name}`", f"`{ast.unparse(each.returns)}`", _docstring(each)]
            for each in kind.body
            if isinstance(each, ast.FunctionDef) and each.returns
            if "property" in map(ast.unparse, each.decorator_list)
        )
    parts = [f"### {kind.name}", _docstring(kind), f"Import it from `{module}`.", _table(rows)]
    return "\n\n".join(parts)


def _errors(classes: dict[str, ast.ClassDef]) -> str:
    reasons: dict[str, str] = {}
    rows = [["Class", "Base", "Reason", "Meaning"]]
    for name, kind in classes.items():
        base = ast.unparse(kind.bases[0])
        reasons[name] = reasons.get(base, "")
        for statement in kind.body:
            match statement:
                case ast.Assign([ast.Name("reason")]) | ast.AnnAssign(ast.Name("reason")):
                    assert statement.value
                    reasons[name] = ast.literal_eval(statement.value)
        rows.append([f"`{name}`", f"`{base}`", f"`{reasons[name]}`", _docstring(kind)])
    return _table(rows)


def _table(rows: list[list[str]]) -> str:
    """Makes a table whose first row is its headings. It leaves out a column that is empty."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    lines = [
        "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in row) + " |"
        for row in zip(*columns, strict=True)
    ]
    return "\n".join([lines[0], "|---" * len(columns) + "|", *lines[1:]])
