"""`gatework predict` and `gatework evaluate`: a saved run of any task, on new data."""

from importlib import import_module
from typing import Annotated, Any

import typer

from gatework.cli.commands.classify import Label, Text
from gatework.cli.commands.forecast import FutureFile
from gatework.cli.commands.seq2seq import Images, OtherBeam, Source
from gatework.cli.commands.tag import Format, Tag, Token
from gatework.cli.options import Device, Json, Run
from gatework.cli.read_options import File, add_series_options
from gatework.cli.request import Request
from gatework.data.options import ReadOptions
from gatework.errors import SettingError
from gatework.tasks.registry import TASKS


def _select_task_options(arguments: dict[str, Any]) -> dict[str, Any]:
    shared_names = ("run", "file", "read_options", "device", "json")
    return {name: value for name, value in arguments.items() if name not in shared_names}


@add_series_options
def predict(
    run: Run,
    read_options: ReadOptions,
    file: Annotated[str | None, typer.Argument(metavar="FILE", help="New data; - is stdin.")] = None,
    more: Annotated[list[str] | None, typer.Argument(metavar="IMAGE", help="Further images.")] = None,
    future_file: FutureFile = None,
    text: Text = None,
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Add a column per class.")] = False,
    spreadsheet: Annotated[bool, typer.Option("--spreadsheet", help="Add inputs; escape formulas.")] = False,
    token: Token = None,
    tag: Tag = None,
    format: Format = None,
    source: Source = None,
    images: Images = None,
    beam: OtherBeam = None,
    device: Device = "auto",
) -> None:
    """Print a saved run's predictions for FILE, without retraining."""
    request = Request(file, read_options, _select_task_options(locals()))
    from gatework import load

    model = load(run, device)
    if more and model.task != "caption":
        raise SettingError(f"This kind of run takes one FILE, but {more[0]!r} follows it.")
    import_module(TASKS[model.task].command_module).print_predictions(model, request)


@add_series_options
def evaluate(
    run: Run,
    file: File,
    read_options: ReadOptions,
    text: Text = None,
    label: Label = None,
    token: Token = None,
    tag: Tag = None,
    source: Source = None,
    images: Images = None,
    beam: OtherBeam = None,
    device: Device = "auto",
    json: Json = False,
) -> None:
    """Score a saved run on FILE."""
    request = Request(file, read_options, _select_task_options(locals()), json)
    from gatework import load

    model = load(run, device)
    import_module(TASKS[model.task].command_module).print_evaluation(model, request)
