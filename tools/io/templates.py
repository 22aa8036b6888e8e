"""Rendering the Jinja templates that ship beside a tool's code."""

from typing import Any

from microtwin.tools.io.text import plain


def render(package: str, name: str, /, **values: Any) -> str:
    """Render a package's template. Values are escaped for HTML; for C, the caller escapes them."""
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
    text = environment.get_template(f"{name}.jinja").render(values)
    return plain(text) if name.endswith(".html") else text
