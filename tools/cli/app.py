"""Finds the command, runs it, and turns each way of ending into an exit status."""

import importlib
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from microtwin import __version__
from microtwin.schema import MicrotwinError
from microtwin.tools.cli.endings import NO_ANSWER
from microtwin.tools.cli.terminal import warn

# Each is a module of this package with a Typer `app`. Only the one that is asked for is imported.
COMMANDS = (
    "run",
    "stream",
    "inspect",
    "profile",
    "check",
    "fix",
    "memory",
    "latency",
    "devices",
    "optimize",
    "golden",
    "diff",
    "eval",
    "export",
    "calibrate",
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"microtwin {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def _application(arguments: Sequence[str]) -> typer.Typer:
    app = typer.Typer(
        help="Run TFLite and Circle models as a microcontroller would.",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    for name in [name for name in COMMANDS if name in arguments[:1]] or COMMANDS:
        app.add_typer(importlib.import_module(f"{__package__}.{name}").app)
    return app


def run_command(arguments: Sequence[str] | None, loaded: Callable[[], None]) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: warn(message)
            application = _application(arguments)
            loaded()
            application(arguments, prog_name="microtwin")
    except SystemExit as ending:
        # Typer ends with 1 for a closed pipe too, and so may a plugin.
        if isinstance(ending.__context__, typer.Exit):
            return ending.__context__.exit_code
        if isinstance(ending.code, str):
            warn(ending.code, "error")
        return NO_ANSWER if ending.code else 0
    except MicrotwinError as error:
        warn(str(error), "error")
        return NO_ANSWER
    return 0
