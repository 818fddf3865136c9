"""Shows mkdocstrings the public names as Python sees them.

Most constructors inherit their arguments, and the checks in their annotations are not for a reader.
"""

import functools
import inspect
import re
import textwrap
import types
import typing

import griffe

import meta_rl
from meta_rl.util.keys import meanings


def plain(kind):
    """An annotation as text, without its checks and its modules."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Annotated:
        return plain(parts[0])
    if origin in (typing.Union, types.UnionType):
        return " | ".join(dict.fromkeys(map(plain, parts)))
    if origin is typing.Literal:
        return f"Literal[{', '.join(map(repr, parts))}]"
    if isinstance(kind, list):
        return f"[{', '.join(map(plain, kind))}]"
    if origin and parts:
        return f"{plain(origin)}[{', '.join(map(plain, parts))}]"
    special = {None: "None", type(None): "None", ...: "..."}
    return special.get(kind) or getattr(kind, "__name__", str(kind))


def default(parameter):
    if parameter.default is parameter.empty or repr(parameter.default) == "<required>":
        return None
    return getattr(parameter.default, "__name__", repr(parameter.default))


def constructor(kind, scope):
    """Its `__init__`, and a docstring that explains each argument of that."""
    init = kind.__new__ if issubclass(kind, tuple) else kind.__init__
    ours = inspect.isfunction(init) and init.__module__ not in ("enum", "json.encoder")
    given = list(inspect.signature(init).parameters.values())[1:] if ours else []
    given = [each for each in given if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    known = {name: text for base in kind.__mro__[::-1] for name, text in meanings(base).items()}
    parameters = [
        griffe.Parameter(
            each.name,
            annotation=griffe.parse_docstring_annotation(plain(each.annotation), scope),
            kind=griffe.ParameterKind[each.kind.name.lower()],
            default=default(each),
        )
        for each in given
    ]
    sections = {"Args": {each.name: known[each.name] for each in given}}
    sections["Attributes"] = meanings(kind, "Attributes")
    parts = [re.split(r"\n\n(?:Args|Attributes):\n", inspect.getdoc(kind))[0]]
    for title, entries in sections.items():
        lines = "\n".join(f"{name}: {text}" for name, text in entries.items())
        parts += [f"{title}:\n{textwrap.indent(lines, ' ' * 4)}"] if entries else []
    function = griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
    return function, "\n\n".join(parts)


class Public(griffe.Extension):
    def on_package(self, *, pkg, **_):
        families = [f"envs.{name}" for name in meta_rl.envs.NAMED]
        scope = griffe.Docstring("", parent=pkg)
        things = {}
        for name in [*meta_rl.__all__, *families, "utils.ClassEncoder"]:
            thing = things[name] = functools.reduce(getattr, name.split("."), meta_rl)
            home = getattr(thing, "__module__", None)
            path = f"{home}.{thing.__name__}" if home else thing.__name__
            if path != f"meta_rl.{name}":
                pkg.set_member(name, griffe.Alias(name.rpartition(".")[2], path))
        for thing in things.values():
            if inspect.isclass(thing):
                shown = pkg.modules_collection[f"{thing.__module__}.{thing.__name__}"]
                function, text = constructor(thing, scope)
                shown.set_member("__init__", function)
                shown.docstring = griffe.Docstring(text, parent=shown, parser="google")
        self.relink(pkg)

    def relink(self, owner):
        """A link in a docstring starts from the top of the manual."""
        if owner.docstring:
            owner.docstring.value = re.sub(
                r"\]\((?=[\w/-]+\.md)", "](../../", owner.docstring.value
            )
        for member in owner.members.values():
            if not member.is_alias:
                self.relink(member)
