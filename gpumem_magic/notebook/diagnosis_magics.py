"""`%gpumem_who`, `%gpumem_free`, `%gpumem_explain`, and the hint after an out-of-memory error."""

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, line_cell_magic, line_magic, magics_class, no_var_expand

from gpumem_magic import api
from gpumem_magic.analysis.oom_causes import Cause
from gpumem_magic.capture import device_usage
from gpumem_magic.capture.oom_cleanup import record_error
from gpumem_magic.errors import GpumemError
from gpumem_magic.notebook import options
from gpumem_magic.notebook.options import add_help
from gpumem_magic.report.usage import format_device_usage, format_release


@magics_class
class DiagnosisMagics(Magics):
    shell: InteractiveShell

    @line_magic
    @add_help(options.WHO)
    def gpumem_who(self, line: str) -> None:
        """Show what uses each GPU's memory now: processes, the CUDA context, the cache, and tensors by variable."""
        options.WHO.parse_line(line)
        usages, is_complete = device_usage.measure_device_usage(self.shell.user_ns)
        print(format_device_usage(usages, is_complete=is_complete))

    @line_magic
    @add_help(options.FREE)
    def gpumem_free(self, line: str) -> None:
        """Release the GPU memory that only the last traceback and cached outputs hold, and empty the cache."""
        options.FREE.parse_line(line)
        before = device_usage.list_allocators()
        release = device_usage.release_ipython_references(self.shell.user_ns)
        print(format_release(release, before, device_usage.list_allocators()))

    @no_var_expand
    @line_cell_magic
    @add_help(options.EXPLAIN)
    def gpumem_explain(self, line: str, cell: str | None = None) -> None:
        """Explain the last error, or the out-of-memory message or log that follows."""
        with options.raise_as_usage_error():
            print(api.explain(f"{line}\n{cell or ''}".strip() or None))


def format_oom_hint(error: BaseException) -> str:
    """Return a two-line hint if `error` is a GPU out-of-memory error, and "" otherwise."""
    record_error(error)
    try:
        explanation = api.explain(error)
    except GpumemError:
        return ""
    if explanation["cause"] in (Cause.HOST_RAM, Cause.NOT_FATAL_WARNING):
        return ""
    title = "The GPU may be out of memory" if explanation["cause"] == Cause.UNDETERMINED else explanation.title
    return (
        f"gpumem: {title}; %gpumem_explain says more.\n"
        "Rerun the cell under %%gpumem to see its layers. That, or %gpumem_free, releases what this traceback holds."
    )
