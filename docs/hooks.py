"""MkDocs hooks: the CLI reference, generated from the commands, and links to the repository's files."""

import html
import re
from collections.abc import Iterator
from typing import Any

import typer

from gatework.cli.main import build_app

_COMMANDS_MARKER = "<!-- commands -->"
_TYPE_SUFFIX = re.compile(r" <(str|path|list\[str\])>$")
_REPOSITORY_LINK = re.compile(r"\[`?([^]`]+)`?\]\(\.\./[^)]+\)")


def on_page_markdown(markdown: str, **_: Any) -> str:
    if _COMMANDS_MARKER in markdown:
        return markdown.replace(_COMMANDS_MARKER, "\n".join(_iter_reference_lines()))
    # Files outside docs/ are not part of the site.
    return _REPOSITORY_LINK.sub(r"`\1`", markdown)


def _iter_reference_lines() -> Iterator[str]:
    group: Any = typer.main.get_command(build_app())
    for name, command in group.commands.items():
        context = typer.Context(command)
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        metavars = [argument.metavar or argument.name.upper() for argument in arguments]
        usage = " ".join(["gatework", name, "[OPTIONS]", *metavars])
        yield f"## {name}\n\n{_escape_markdown(command.help)}\n\n```text\n{usage}\n```\n"
        yield "| Argument | Description |\n| --- | --- |"
        for parameter in command.params:
            if record := parameter.get_help_record(context):
                flags = _TYPE_SUFFIX.sub("", record[0])
                yield f"| <code>{_escape_markdown(flags)}</code> | {_escape_markdown(record[1])} |"
        yield ""


def _escape_markdown(text: str) -> str:
    return re.sub(r"[|*_[\]\\]", lambda match: f"&#{ord(match[0])};", html.escape(" ".join(text.split())))
