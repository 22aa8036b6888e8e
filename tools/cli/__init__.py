"""The `microtwin` command."""

from microtwin.tools.cli.app import main

__all__ = ["main"]
