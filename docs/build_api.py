"""Write ``api.md`` from the docstrings: ``python docs/build_api.py``."""

import importlib
import inspect
import re
import textwrap
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
SUBMODULES = ["functional", "head", "stats", "distributed", "optim", "evaluation", "training"]
MODULES = ["largemargin", *(f"largemargin.{name}" for name in [*SUBMODULES, "caffe"])]


def render():
    parts, seen = ["# API reference", "Built from the docstrings by `docs/build_api.py`."], set()
    for module in map(importlib.import_module, MODULES):
        parts += [f"## `{module.__name__}`", prose(module)]
        for name in module.__all__:
            member = getattr(module, name)
            if callable(member) and member not in seen:
                seen.add(member)
                parts += describe(name, member)
    return "\n\n".join(parts) + "\n"


def describe(name, member):
    parts = [f"### `{name}`", signature(name, member), prose(member)]
    for method_name, method in methods(member):
        call = parameters(method) if callable(method) else ""
        parts += [f"**`{name}.{method_name}{call}`**", prose(method)]
    return [part for part in parts if part]


def methods(member):
    """A class's documented methods and properties, with those of its private bases."""
    if not inspect.isclass(member):
        return []
    bases = [
        base
        for base in member.__mro__[1:]
        if re.match(r"largemargin.*\._", f"{base.__module__}.{base.__name__}")
        and base.__name__ != "Margin"
    ]
    found = {name: getattr(member, name) for base in [member, *bases] for name in vars(base)}
    return [
        (name, value)
        for name, value in found.items()
        if (inspect.isroutine(value) or isinstance(value, property))
        and re.fullmatch(r"[a-z]\w*|__call__", name)
        and name not in getattr(member, "_fields", ())
        and value.__doc__
    ]


def signature(name, member):
    if inspect.isclass(member) and issubclass(member, Exception):
        return ""
    lines = textwrap.fill(name + parameters(member), 96, subsequent_indent="    ")
    return f"```text\n{lines}\n```"


def parameters(function):
    shown = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(shown))


def prose(member):
    """Return a Google-style docstring as Markdown."""
    if not member.__doc__:
        raise ValueError(f"{member} is public, and has no docstring.")
    sections = re.compile(r"^(Args|Attributes|Returns|Raises|Example):\n", re.M)
    blocks = sections.split(inspect.getdoc(member))
    parts = [blocks[0].strip().replace("::\n", ":\n")]
    for title, body in zip(blocks[1::2], map(textwrap.dedent, blocks[2::2]), strict=True):
        if title == "Example":
            parts.append(f"```pycon\n{body.strip()}\n```")
        else:
            items = re.sub(r"^(\*{0,2}\w+):", r"- `\1`:", body.strip(), flags=re.M)
            parts.append(f"{title}:\n\n{items}")
    return re.sub(r"(?<!`)``(?!`)", "`", "\n\n".join(parts))


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
