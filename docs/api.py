"""Write ``api.md`` from what griffe reads in the source: ``python docs/api.py``."""

import re
import textwrap
from pathlib import Path

import griffe

PAGE = Path(__file__).with_name("api.md")


def render():
    source = PAGE.parent.parent / "src"
    package = griffe.load("largemargin", search_paths=[source], docstring_parser="google")
    parts, seen = ["# API reference", "Built from the docstrings by `python docs/api.py`."], set()
    for module in public_modules(package):
        exported = [module[name] for name in module.exports or ()]
        documented = [member for member in exported if member.is_class or member.is_function]
        members = [member for member in documented if member.canonical_path not in seen]
        seen.update(member.canonical_path for member in members)
        parts += [f"## `{module.path}`", *prose(module)] if members else []
        for member in members:
            call = signature(member)
            parts += [f"### `{member.name}`", *([fenced("text", call)] if call else [])]
            parts += prose(member)
            for method in methods(member):
                parts += [f"**`{member.name}.{signature(method) or method.name}`**", *prose(method)]
    return "\n\n".join(parts) + "\n"


def public_modules(module):
    yield module
    for name, child in sorted(module.members.items()):
        if not child.is_alias and child.is_module and not child.is_private and name != "cli":
            yield from public_modules(child)


def methods(member):
    """A class's documented methods and properties, with those of its unexported bases."""
    for name, method in member.all_members.items() if member.is_class else ():
        owner = method.final_target.parent if method.is_alias else method.parent
        own = not method.inherited or owner.name not in member.package.exports
        if own and re.fullmatch(r"[a-z]\w*|__call__", name) and method.docstring:
            yield method


def signature(member):
    if member.is_attribute or (member.is_class and "__init__" not in member.all_members):
        return ""
    function = member.all_members["__init__"] if member.is_class else member
    shown = [
        griffe.Parameter(parameter.name, kind=parameter.kind, default=default(parameter))
        for parameter in function.parameters
        if parameter.name not in ("self", "cls")
    ]
    return griffe.Function(member.name, parameters=griffe.Parameters(*shown)).signature()


def default(parameter):
    """A constant's value says more than its name."""
    value = parameter.default
    if isinstance(value, griffe.ExprName) and value.resolved and value.resolved.is_attribute:
        return value.resolved.value
    return value


def fenced(language, code):
    wrapped = textwrap.fill(code, 96, subsequent_indent="    ") if language == "text" else code
    return f"```{language}\n{wrapped}\n```"


def prose(member):
    """Yield a docstring's sections as Markdown."""
    if member.docstring is None:
        raise ValueError(f"{member.path} is public, and has no docstring.")
    for section in member.docstring.parse(warnings=False, returns_multiple_items=False):
        if section.kind == "text":
            yield markdown(section.value)
        elif section.kind == "admonition":
            yield fenced("pycon", section.value.description)
        else:
            yield f"{section.kind.value.capitalize()}:"
            yield "\n".join(map(item, section.value))


def item(entry):
    name = getattr(entry, "name", entry.annotation)
    text = markdown(entry.description).replace("\n", "\n  ")
    return f"- `{name}`: {text}" if name else f"- {text}"


def markdown(text):
    text = re.sub(r":[a-z]+:`(?:~[\w.]*\.)?", "`", text)
    return text.replace("``", "`").replace("::\n", ":\n")


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
