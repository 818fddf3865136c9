"""Renders a `math` block as MathML, which a browser shows with no script and no network."""

from latex2mathml.converter import convert
from pymdownx.superfences import SuperFencesException


def render(source, language, css_class, *_, **__):
    # Browsers put no space around the name of a function.
    spaced = source.replace(r"\log", r"\,\log\,")
    # On a narrow screen, formulas that stand side by side go below each other.
    mathml = "".join(convert(part, display="block") for part in spaced.split(r"\qquad"))
    if "\\" in mathml:
        raise SuperFencesException(f"this formula has a command that is not known: {source}")
    return f'<div class="{css_class}">{mathml}</div>'
