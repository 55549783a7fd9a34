"""`gatework export`."""

from typing import Annotated

import typer

from gatework.cli.options import Run
from gatework.cli.output import render_flags


def export(
    run: Run,
    onnx: Annotated[str, typer.Option(metavar="PATH", help="The file to write, such as model.onnx.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier export.")] = False,
) -> None:
    """Write a run as ONNX, for `python -m gatework.serving PATH`."""
    from gatework import export_onnx

    result = export_onnx(run, onnx, overwrite)
    print(f"Wrote {', '.join(map(str, [result.model, *result.other_files]))} and {result.description}.")
    print(render_flags(result.statement))
    print(f"`python -m gatework.serving` runs it with {', '.join(result.packages)}.")
