"""Describes what is public. `python -m tests.release.surface > tests/release/VERSION.json` records a release."""

import argparse
import dataclasses
import inspect
import json
import re
from pathlib import Path

import fastops
from fastops import cli

ROOT = Path(fastops.__file__).parents[1]


def _is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("fastops")


def _parameters(function):
    """Each as `name`, `*name` or `**name`, then `=default` if it has one, after `key ` if it is keyword-only."""
    marks = {
        inspect.Parameter.VAR_POSITIONAL: "*",
        inspect.Parameter.VAR_KEYWORD: "**",
        inspect.Parameter.KEYWORD_ONLY: "key ",
    }
    return [
        marks.get(p.kind, "") + p.name + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(function).parameters.values()
    ]


def _describe(name, value):
    """What a class takes from torch is torch's to keep."""
    yield name, _parameters(value) if inspect.isfunction(value) else None
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from _describe(f"{name}.{member}", getattr(value, member))
    elif inspect.isclass(value):
        yield from ((f"{name} is a {base.__name__}", None) for base in value.__bases__ if base.__name__[0] != "_")
        for member in {member for base in filter(_is_ours, value.__mro__) for member in vars(base)}:
            if not member.startswith("_") or member in ("__init__", "__call__", "__enter__", "__iter__", "__len__"):
                yield from _describe(f"{name}.{member}", getattr(value, member))
        if dataclasses.is_dataclass(value):
            yield from ((f"{name}.{field.name}", None) for field in dataclasses.fields(value) if field.name[0] != "_")


def _flags(name, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                yield from _flags(f"{name} {command}", inner)
        else:
            yield from ((f"{name} {flag}", None) for flag in action.option_strings or [action.dest])


def surface():
    found = dict([*_describe("fastops", fastops), *_flags("fastops", cli._parser())])
    programs = {path: [] for path in ROOT.glob("examples/*.py")}
    programs[ROOT / "benchmarks/__main__.py"] = [ROOT / "benchmarks/harness.py"]
    for path, helpers in programs.items():
        text = "".join(each.read_text(encoding="utf-8") for each in (path, *helpers))
        flags = re.findall(r'add_argument\(\s*"([\w-]+)"', text)
        found |= {f"{path.relative_to(ROOT)} {flag}": None for flag in flags}
    for path in [*ROOT.glob("fastops/**/*.py"), *ROOT.glob("csrc/**/*.*")]:
        found |= {f"${name}": None for name in re.findall(r'"(FASTOPS_\w+)"', path.read_text(encoding="utf-8"))}
    return dict(sorted(found.items()))


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in surface().items()) + "\n}")
