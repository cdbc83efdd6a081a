"""The progress bar of a simulation or a plan search."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from html import escape

from IPython.core.interactiveshell import InteractiveShell
from IPython.display import DisplayHandle

from gpumem_magic.interrupts import defer_interrupts
from gpumem_magic.planning.search import ProgressCallback

_ERASE_LINE = "\r\x1b[K"


@contextmanager
def show_progress(shell: InteractiveShell, placeholder: DisplayHandle | None = None) -> Iterator[ProgressCallback]:
    """The bar appears at the first call of the callback, and is removed at the end of the block.

    `placeholder` is an empty output that the bar takes; otherwise it is a new output.
    """
    handle, is_visible = placeholder or DisplayHandle(), False
    has_front_end = hasattr(shell, "kernel")

    def update_progress(fraction: float, subject: str) -> None:
        nonlocal is_visible
        text = f"gpumem: simulating {subject.replace('_', ' ') or 'the step'}…"
        with defer_interrupts():
            if has_front_end:
                bar = f'<progress value="{fraction:.2f}" max="1" style="vertical-align:middle"></progress>'
                html = f'{bar} {escape(text)} <span style="opacity:.7">Interrupt the kernel to stop.</span>'
                bundle = {"text/plain": f"{text} {fraction:.0%}", "text/html": html}
                if is_visible or placeholder:
                    handle.update(bundle, raw=True)
                else:
                    handle.display(bundle, raw=True)
            elif sys.stderr.isatty():
                print(f"{_ERASE_LINE}{text} {fraction:.0%}", end="", file=sys.stderr, flush=True)
            is_visible = True

    try:
        yield update_progress
    finally:
        if is_visible and has_front_end:
            handle.update({"text/plain": ""}, raw=True)
        elif is_visible and sys.stderr.isatty():
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)
