"""`%%gpumem`, `%gpumem_limit`, `%gpumem_fit`, `%gpumem_plan` and `%gpumem_diff`."""

import ast
import io
import linecache
import sys
import tokenize
from typing import Any

from IPython.core.error import UsageError
from IPython.core.inputtransformer2 import leading_empty_lines
from IPython.core.interactiveshell import ExecutionResult, InteractiveShell
from IPython.core.magic import Magics, line_cell_magic, line_magic, magics_class, needs_local_scope, no_var_expand
from IPython.display import display

from gpumem_magic import api
from gpumem_magic.builder.sources import iter_user_frames
from gpumem_magic.capture import limits
from gpumem_magic.errors import BudgetError
from gpumem_magic.notebook import completion, options
from gpumem_magic.notebook.cell_recorder import CellRecorder
from gpumem_magic.notebook.diagnosis_magics import DiagnosisMagics, format_oom_hint
from gpumem_magic.notebook.options import add_help, raise_as_usage_error
from gpumem_magic.notebook.progress import show_progress
from gpumem_magic.notebook.sharing_magics import SharingMagics
from gpumem_magic.notebook.transform import BEGIN_OPTION, MagicWithArguments, transform_cell_magic
from gpumem_magic.report import note_sync


@magics_class
class GpumemMagics(Magics):
    shell: InteractiveShell

    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        self._recorder_by_source: dict[str, CellRecorder] = {}  # for cells that are still running
        self.stop_completing = completion.install_completer(shell.Completer)
        self._was_limit_pending = False
        self._has_statement_failed = False  # its report replaces the OOM hint

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    @add_help(options.RECORD)
    def gpumem(self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> Any:
        """Record the cell's GPU memory and show the report. `%gpumem STATEMENT` records one statement."""
        if cell is None and line.startswith(BEGIN_OPTION):
            return self._record_running_cell(line.removeprefix(BEGIN_OPTION))
        __tracebackhide__ = True
        if cell is None:
            line, cell = options.split_statement(line)
        return self._record_code(line, cell, local_ns)

    @line_magic
    @add_help(options.LIMIT)
    def gpumem_limit(self, line: str) -> None:
        """Make each GPU behave like a smaller one, until `%gpumem_limit off`. With no size, show the limit."""
        args = options.LIMIT.parse_line(line)
        with raise_as_usage_error():
            print(limits.get_limit_status() if args.size is None else api.limit(args.size, args.device))
        self._was_limit_pending = limits.is_limit_pending()

    @line_magic
    @add_help(options.FIT)
    def gpumem_fit(self, line: str) -> None:
        """Replay the last recording on a GPU of this size. With no size, open the what-if panel."""
        args = options.FIT.parse_line(line)
        with raise_as_usage_error():
            recording = api.find_recording(args.of)
            other_batch = args.batch and api.find_recording(args.batch)
            if args.size:
                report = recording.fit(
                    args.size,
                    args.settings,
                    other_batch=other_batch,
                    batch_sizes=args.batch_sizes,
                    largest_batch=args.largest_batch,
                    longest_sequence=args.longest_sequence,
                )
                print(report)
            elif args.settings or args.batch or args.batch_sizes or args.largest_batch or args.longest_sequence:
                raise UsageError("pass a GPU or size first, as in %gpumem_fit 6GB --batch small")
            else:
                display(recording.what_if())

    @line_magic
    @add_help(options.PLAN)
    def gpumem_plan(self, line: str) -> None:
        """Find the changes with which the last recording's step fits, and show their code."""
        args = options.PLAN.parse_line(line)
        with raise_as_usage_error(), show_progress(self.shell) as on_progress:
            report = api.find_recording(args.of).plan(args.size, on_progress=on_progress)
        display(report)

    @line_magic
    @add_help(options.DIFF)
    def gpumem_diff(self, line: str) -> None:
        """Compare two recordings at their peaks, by category and by layer."""
        args = options.DIFF.parse_line(line)
        with raise_as_usage_error():
            display(api.diff(args.before, args.after))

    def on_post_run_cell(self, result: ExecutionResult | None) -> None:
        was_recorded, self._has_statement_failed = bool(self._recorder_by_source) or self._has_statement_failed, False
        if result and result.error_in_exec and not was_recorded and (hint := format_oom_hint(result.error_in_exec)):
            print(hint)
        # Magics such as %%capture run cells within the cell. A cancelled `await` gives no result.
        for source in list(self._recorder_by_source):
            if result is None or (result.info and result.info.raw_cell == source):
                error = (result.error_before_exec or result.error_in_exec) if result else KeyboardInterrupt()
                try:
                    self._recorder_by_source.pop(source).finish(error)
                except KeyboardInterrupt as interrupt:
                    if result and not error:
                        result.error_in_exec = interrupt  # so that Run All stops
                except BudgetError as violation:
                    self.shell.showtraceback((BudgetError, violation, None))
                    if result:
                        result.error_in_exec = violation
        limits.refresh_limits()
        if self._was_limit_pending and not limits.is_limit_pending():
            self._was_limit_pending = False
            print(limits.get_limit_status())

    def on_post_execute(self) -> None:
        """A silent request has no post_run_cell event."""
        result = self.shell.last_execution_result
        if self._recorder_by_source and result and result.info and result.info.silent:
            self.on_post_run_cell(result)

    def _record_running_cell(self, line: str) -> None:
        result = self.shell.displayhook.exec_result
        if result is None:
            raise UsageError("%%gpumem must be the first line of its cell")
        source = result.info.raw_cell
        if source not in self._recorder_by_source:  # %%timeit above it would start a recorder for each repetition
            filename = next((frame.f_code.co_filename for frame in iter_user_frames(sys._getframe())), "")
            _show_magic_in_tracebacks(filename, line)
            recorder = self._recorder_by_source[source] = CellRecorder(
                self.shell, self._parse_record_options(line), filename, _strip_leading_blank_lines(source)
            )
            recorder.show_live_view()

    def _record_code(self, line: str, source: str, local_ns: dict[str, Any] | None) -> Any:
        """Run and record `source`, for the line magic and for callers of `run_cell_magic`."""
        __tracebackhide__ = True
        args, shell = self._parse_record_options(line), self.shell
        if not source.strip():
            raise UsageError("%gpumem needs a statement to record; %%gpumem records a whole cell")
        code = shell.transform_cell(source)
        filename = shell.compile.cache(code, shell.execution_count - 1)
        body = shell.transform_ast(shell.compile.ast_parse(code, filename)).body
        last_expression = (
            body.pop().value if body and isinstance(body[-1], ast.Expr) else ast.Constant(None, lineno=1, col_offset=0)
        )
        compiler: Any = shell.compile
        statements = compiler(ast.Module(body, []), filename, "exec")
        expression = compiler(ast.Expression(last_expression), filename, "eval")
        recorder = CellRecorder(shell, args, filename, _strip_leading_blank_lines(source))
        try:
            recorder.show_live_view()
            exec(statements, shell.user_global_ns, local_ns)
            value = eval(expression, shell.user_global_ns, local_ns)
        except BaseException as error:
            self._has_statement_failed = True
            recorder.finish(error)
            raise
        recorder.finish(None)
        return None if _ends_with_semicolon(code) else value

    def _parse_record_options(self, line: str) -> Any:
        return options.RECORD.parse_line(self.shell.var_expand(line))


def register(shell: InteractiveShell) -> None:
    magics = GpumemMagics(shell)
    shell.register_magics(magics, DiagnosisMagics(shell), SharingMagics(shell))
    shell.input_transformers_cleanup.append(transform_cell_magic)
    shell.input_transformer_manager.token_transformers.append(MagicWithArguments)
    shell.events.register("post_run_cell", magics.on_post_run_cell)
    shell.events.register("post_execute", magics.on_post_execute)


def unregister(shell: InteractiveShell) -> None:
    manager: Any = shell.magics_manager
    magics = manager.registry.pop(GpumemMagics.__name__)
    magics.on_post_run_cell(None)
    for instance in (magics, *(manager.registry.pop(cls.__name__) for cls in (DiagnosisMagics, SharingMagics))):
        shell.configurables.remove(instance)
        for kind, magic_by_name in instance.magics.items():
            for name in magic_by_name:
                manager.magics[kind].pop(name, None)
    shell.input_transformers_cleanup.remove(transform_cell_magic)
    shell.input_transformer_manager.token_transformers.remove(MagicWithArguments)
    shell.events.unregister("post_run_cell", magics.on_post_run_cell)
    shell.events.unregister("post_execute", magics.on_post_execute)
    magics.stop_completing()
    note_sync.unregister_comm_target()
    if limits.is_limit_set():
        print(api.limit(None))


def _ends_with_semicolon(code: str) -> bool:
    tokens = tokenize.generate_tokens(io.StringIO(code).readline)
    return [token.string for token in tokens if token.string.strip() and token.type != tokenize.COMMENT][-1:] == [";"]


def _show_magic_in_tracebacks(filename: str, option_text: str) -> None:
    """Replace the generated call with the magic. It is a comment, because IPython parses the cell to highlight it."""
    lines = linecache.getlines(filename)
    if lines and BEGIN_OPTION in lines[0]:
        lines[0] = f"# %%gpumem{option_text}\n"


def _strip_leading_blank_lines(source: str) -> str:
    """IPython numbers a cell's lines from the first non-blank line."""
    return "".join(leading_empty_lines(source.splitlines(keepends=True)))
