"""Finds the command, runs it, and turns each way of ending into an exit status."""

import importlib
import os
import sys
from collections.abc import Sequence

import typer

from microtwin.schema import MicrotwinError
from microtwin.tools.cli.terminal import warn

# Each is a module of this package with a Typer `app`. Only the one that is asked for is imported.
COMMANDS = (
    "run",
    "inspect",
    "profile",
    "check",
    "memory",
    "optimize",
    "golden",
    "diff",
    "eval",
    "export",
)

BAD_INPUT = 2


def _application(arguments: Sequence[str]) -> typer.Typer:
    app = typer.Typer(
        help="Run TFLite and Circle models as a microcontroller would.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(lambda: None)
    for name in [name for name in COMMANDS if name in arguments[:1]] or COMMANDS:
        app.add_typer(importlib.import_module(f"{__package__}.{name}").app)
    return app


def run_command(arguments: Sequence[str] | None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    try:
        try:
            _application(arguments)(arguments, prog_name="microtwin")
        finally:
            sys.stdout.flush()
    except SystemExit as ending:
        # Typer ends with 1 for a closed pipe, which would read as a negative answer.
        return (
            BAD_INPUT if isinstance(ending.__context__, BrokenPipeError) else int(ending.code or 0)
        )
    except MicrotwinError as error:
        warn(str(error), "error")
        return BAD_INPUT
    except OSError as error:
        # Python would try to flush standard output again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            warn(str(error), "error")
        return BAD_INPUT
    return 0
