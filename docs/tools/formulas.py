"""Renders a `math` block as MathML, which a browser shows with no script and no network."""

from latex2mathml.converter import convert


def render(source, language, css_class, *_, **__):
    return f'<div class="{css_class}">{convert(source, display="block")}</div>'
