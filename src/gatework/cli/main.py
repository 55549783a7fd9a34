"""The `gatework` command."""

import io
import logging
import os
import sys
from importlib import import_module
from typing import Annotated

import typer

from gatework import __version__, _distributed_env
from gatework.cli.allocator import tune_memory
from gatework.cli.commands.decompose import decompose
from gatework.cli.commands.export import export
from gatework.cli.commands.inspect import inspect
from gatework.cli.commands.predict import evaluate, predict
from gatework.cli.commands.reproduce import reproduce
from gatework.cli.output import FlagFormatter, render_flags
from gatework.errors import GateworkError
from gatework.tasks.registry import TASKS


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"gatework {__version__}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version)
    ] = False,
) -> None:
    """Typer takes the options that precede a command from this signature."""


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Fast recurrent networks for your own series and text, honestly compared with simple methods.",
        callback=_declare_global_options,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    modules = dict.fromkeys(spec.command_module for spec in TASKS.values())
    task_commands = [command for module in modules for command in import_module(module).COMMANDS]
    for command in (*task_commands, predict, evaluate, export, inspect, decompose, reproduce):
        # The default summary is truncated to one line.
        app.command(short_help=str(command.__doc__).partition("\n")[0])(command)
    return app


def main() -> None:
    tune_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):  # results hold users' text, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    logger = logging.getLogger("gatework")
    handler = logging.StreamHandler()
    handler.setFormatter(FlagFormatter())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if _distributed_env.is_main_process() else logging.ERROR)
    if not _distributed_env.is_main_process():
        sys.stdout = open(os.devnull, "w", encoding="utf-8", errors="ignore")  # noqa: SIM115
    try:
        build_app()()
    except (GateworkError, OSError) as error:
        print(render_flags(f"Error: {error}"), file=sys.stderr)
        sys.exit(2)
