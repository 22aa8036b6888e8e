"""Rendering the Jinja templates that ship beside a tool's code."""

from typing import Any


def render(package: str, name: str, /, **values: Any) -> str:
    """HTML is escaped here. Whoever renders C must pass only text that is safe in it."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        autoescape=jinja2.select_autoescape(["html.jinja"]),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["grouped"] = "{:,}".format
    return environment.get_template(f"{name}.jinja").render(values)
