"""An argument is explained once, under `Args:`, by the class that introduces it."""

import inspect
import re
import textwrap
from typing import Any, TypeVar

C = TypeVar("C", bound=type)
# A break inside a word or a link would come back as a space.
_WRAPPER = textwrap.TextWrapper(
    96, " " * 4, " " * 8, break_long_words=False, break_on_hyphens=False
)


def meanings(thing: Any, title: str = "Args") -> dict[str, str]:
    """What the docstring of a class or function says of each argument, or attribute."""
    docstring = inspect.cleandoc(thing.__doc__ or "")
    section = docstring.partition(f"\n{title}:\n")[2].partition("\n\n")[0]
    entries = re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", section, re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in entries}


def documented(cls: C) -> C:
    """Completes a class's `Args:` from its base classes, so that `help` explains them all."""
    known = {name: text for base in cls.__mro__[::-1] for name, text in meanings(base).items()}
    entries = [
        _WRAPPER.fill(f"{name}: {known[name]}")
        for name in inspect.signature(cls.__init__).parameters  # type: ignore[misc]
        if name in known
    ]
    prose = inspect.cleandoc(cls.__doc__ or "").partition("\n\nArgs:\n")[0]
    cls.__doc__ = "\n".join([prose, "", "Args:", *entries]) if entries else prose
    return cls
