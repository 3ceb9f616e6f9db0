"""The `feedline` command. Each subcommand imports what does its work only when it runs, so that help is quick."""

import sys
import warnings
from typing import Annotated

import typer

from feedline.tools.cli import inspect, prepare, run
from feedline.tools.cli.terminal import err, out

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for _command in (
    run.run,
    inspect.info,
    inspect.stats,
    inspect.preview,
    inspect.check,
    prepare.convert,
    prepare.index,
    prepare.download,
    prepare.compile,
):
    app.command()(_command)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        out.print(f"feedline {version('feedline')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Image datasets to augmented training batches."""


def main() -> None:
    """Run a command. A user's mistake is a message and an exit status, not a traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: err.print(f"warning: {message}")
        try:
            app(prog_name="feedline")
        except (ValueError, TypeError, IndexError, OSError, ImportError) as error:
            err.print("\n".join([f"error: {error}", *getattr(error, "__notes__", [])]))
            sys.exit(1)
