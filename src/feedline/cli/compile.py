"""`feedline compile`."""

from typing import Annotated

import typer

from feedline.cli.console import out, progress


def compile(
    cpu: Annotated[
        str | None,
        typer.Option(metavar="LEVEL", help="x86-64-v2, x86-64-v3 (AVX2), x86-64-v4 (AVX-512) or generic."),
    ] = None,
) -> None:
    """Compile all kernels now, so that no run waits for them.

    They are for this very processor, or with --cpu for any that has that level. NUMBA_CACHE_DIR chooses the folder.

    \b
    Examples:
      feedline compile
      feedline compile --cpu x86-64-v3
    """
    from feedline.tools.compile import compile_all

    with progress("compiling kernels", None):
        folder = compile_all(cpu)
    out.print(f"The kernels for {cpu or 'this processor'} are in {folder}")
