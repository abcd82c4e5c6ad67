"""Shows that a stock forward is the code that a rule was written for.

A fingerprint is a hash of a function's syntax tree, and of those of the methods and neighbours that it calls. Comments,
docstrings, annotations and the wording of errors are left out. known_code.json lists those that have been read.
"""

import ast
import functools
import hashlib
import inspect
import json
import linecache
import operator
from collections.abc import Callable, Iterator
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from fastops.ops.core.torch_internals import not_traced

KNOWN_CODE = Path(__file__).with_name("known_code.json")

_UNREAD_FIELDS = ("annotation", "returns", "decorator_list", "type_comment", "type_params", "kind", "ctx")


def name_of(function: Any) -> str:
    """By its code, which `functools.wraps` does not disguise."""
    if isinstance(function, FunctionType):
        return f"{function.__globals__.get('__name__')}.{function.__code__.co_name}"
    return function.__name__ if isinstance(function, BuiltinFunctionType) else repr(type(function))


@functools.lru_cache(maxsize=2)  # Keeping every tree would lengthen the garbage collector's pauses.
def _definitions(text: str) -> dict[CodeType, ast.FunctionDef]:
    """By their compiled code, so that a file which is not what was imported proves nothing."""
    tree = ast.parse(text)
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    at_line = {(node.name, _first_line(node)): node for node in functions}
    codes = list(nested_code(compile(tree, "", "exec", dont_inherit=True)))
    return {code: at_line[key] for code in codes if (key := (code.co_name, code.co_firstlineno)) in at_line}


def _first_line(node: ast.FunctionDef) -> int:
    return node.decorator_list[0].lineno if node.decorator_list else node.lineno


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def definition_of(function: Any) -> ast.FunctionDef | None:
    if not isinstance(function, FunctionType):
        return None
    text = "".join(linecache.getlines(function.__code__.co_filename, function.__globals__))
    try:
        return _definitions(text).get(function.__code__)
    except SyntaxError:  # as in a notebook's cell
        return None


def _read(node: Any) -> Iterator[Any]:
    """The nodes that matter, and their fields, in a form that is the same in every version of Python."""
    if isinstance(node, list):
        for item in node:
            yield from _read(item)
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return
    elif isinstance(node, ast.Raise | ast.Constant):
        yield repr(node.value) if isinstance(node, ast.Constant) else "raise"
    elif isinstance(node, ast.AST):
        yield node
        for field, value in ast.iter_fields(node):
            if field not in _UNREAD_FIELDS and value not in (None, []):
                yield field
                yield from _read(value)
        yield ")"
    else:
        yield repr(node)


def _behind_hub_layer(value: Any) -> Any:
    """The `kernels` package makes a module of each function that it could replace."""
    if not hasattr(value, "kernel_layer_name") or not name_of(type(value).forward).startswith("kernels."):
        return value
    return inspect.getclosurevars(type(value).forward).nonlocals.get("func", value)


class Proof:
    """The fingerprint of `function`, which may be a method of `cls`.

    Attributes:
        names: the attributes, arguments and globals that the function itself mentions.
        all_names: the same, for all the functions that it reaches, which are `functions`.
        methods: those of `cls` that it reaches, which an instance could override.
        holds: says whether all that it reaches is still what it was.
    """

    def __init__(self, function: Any, cls: type | None = None) -> None:
        self.methods: list[str] = []
        self.all_names: set[str] = set()
        self.functions: set[Any] = set()
        self._cls, self.has_source = cls, definition_of(function) is not None
        self._bindings: list[tuple[Any, str, Any]] = []
        if cls:
            self._bind(cls, "forward")
        self.fingerprint = hashlib.sha256(" ".join(self._words(function)).encode()).hexdigest()[:12]
        nodes = list(_read(definition_of(function)))
        self.names = frozenset(
            vars(node).get(field) for node in nodes if isinstance(node, ast.AST) for field in ("attr", "arg", "id")
        )
        self.holds = _check_of(self._bindings)

    def is_known_as(self, name: str) -> bool:
        return self.fingerprint in _known().get(name, ())

    def _bind(self, owner: Any, name: str) -> Any:
        value = getattr(owner, name, None)
        if value is not None:
            self._bindings.append((owner, name, value))
        return value

    def _words(self, function: Any) -> Iterator[str]:
        self._bind(function, "__code__")
        if (definition := definition_of(function)) is None:
            yield name_of(function)
        elif function not in self.functions:
            self.functions.add(function)
            if hasattr(function, "__wrapped__"):
                yield from self._words(function.__wrapped__)
            for item in _read(definition):
                yield item if isinstance(item, str) else type(item).__name__
                if isinstance(item, ast.Name | ast.Attribute):
                    self.all_names.add(item.id if isinstance(item, ast.Name) else item.attr)
                    yield from self._words_behind(item, function)

    def _words_behind(self, node: ast.Name | ast.Attribute, function: FunctionType) -> Iterator[str]:
        """A method or a neighbour counts by its code. A function of another module is trusted to keep to its name."""
        owner = self._owner_of(node, function)
        name = node.id if isinstance(node, ast.Name) else node.attr
        if owner is None or not callable(value := getattr(owner, name, None)) or isinstance(value, type):
            return
        value = _behind_hub_layer(self._bind(owner, name))
        if owner is self._cls:
            self.methods.append(name)
        if isinstance(owner, type) or getattr(value, "__globals__", None) is function.__globals__:
            yield from self._words(value)
        else:
            yield name_of(
                inspect.unwrap(value, stop=lambda outer: not name_of(outer).startswith("transformers.utils."))
            )

    def _owner_of(self, node: ast.expr, function: FunctionType) -> Any:
        """The module or the class in which a name is looked up, if it is not local."""
        if isinstance(node, ast.Name):
            return None if node.id in function.__code__.co_varnames else inspect.getmodule(function)
        if not isinstance(node, ast.Attribute):
            return None
        if ast.unparse(node.value) == "self":
            return self._cls
        if ast.unparse(node.value) == "super()":
            return inspect.getclosurevars(function).nonlocals["__class__"].__mro__[1]
        outer = self._owner_of(node.value, function)
        owner = getattr(outer, vars(node.value).get("attr") or vars(node.value).get("id", ""), None)
        return owner if isinstance(owner, ModuleType) else None


def _check_of(bindings: list[tuple[Any, str, Any]]) -> Callable[[], bool]:
    owners, names, values = zip(*bindings, strict=True) if bindings else ((), (), ())

    @not_traced
    def holds() -> bool:
        return all(map(operator.is_, map(getattr, owners, names), values))

    return holds


@functools.cache
def _known() -> dict[str, dict[str, str]]:
    return json.loads(KNOWN_CODE.read_text(encoding="utf-8"))
