"""Finds the command, runs it, and turns each way of ending into an exit status."""

import importlib
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from microtwin import __version__
from microtwin.schema import MicrotwinError
from microtwin.tools.cli.endings import NO_ANSWER
from microtwin.tools.cli.options import with_flags
from microtwin.tools.cli.terminal import warn

JOBS = {
    "Try it": ("examples",),
    "Will it run": ("check", "fix", "inspect", "devices"),
    "Make it fit": ("memory", "optimize", "quantize"),
    "Make it fast": ("latency", "calibrate", "profile"),
    "Prove it": ("run", "eval", "stream", "diff", "golden"),
    "Ship it": ("export", "compile"),
}
"""The commands under their headings in --help. Each is a module here with a function `command`,
or with a Typer `app` if it has subcommands."""
COMMANDS = [name for names in JOBS.values() for name in names]


class _CommandsByJob(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """List each command with the whole first sentence of its help."""
        width = max(map(len, COMMANDS))
        for job, names in JOBS.items():
            rows = [
                (name.ljust(width), (command.help or "").split(". ")[0].rstrip("."))
                for name in names
                if (command := self.commands.get(name))
            ]
            with formatter.section(job):
                formatter.write_dl(rows)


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
        cls=_CommandsByJob,
        help="Run TFLite and Circle models as a microcontroller would.",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    # Only the command that is asked for is imported.
    for name in [name for name in COMMANDS if name in arguments[:1]] or COMMANDS:
        module = importlib.import_module(f"{__package__}.{name}")
        if hasattr(module, "app"):
            app.add_typer(module.app)
        else:
            app.command(name)(with_flags(module.command))
    return app


def run_command(arguments: Sequence[str] | None, loaded: Callable[[], None]) -> int:
    """Run these arguments, or else the process's, whose wildcards Typer expands on Windows."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: warn(message)
            application = _application(sys.argv[1:] if arguments is None else arguments)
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
