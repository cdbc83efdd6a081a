"""Finds statements in the user's source, and writes edits of them as code to paste."""

import ast
import linecache
import textwrap
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from types import FrameType
from typing import NamedTuple, TypeGuard

from gpumem_magic.builder.sources import get_ipython_shell, is_user_file, iter_user_frames

_MAX_HISTORY_CELL_COUNT = 200


@dataclass(frozen=True, eq=False)
class SourceFile:
    """A script or a notebook cell, as it was when it ran."""

    filename: str
    lines: list[str]

    @classmethod
    def from_filename(cls, filename: str) -> "SourceFile":
        return cls(filename, linecache.getlines(filename))

    @cached_property
    def tree(self) -> ast.Module:
        """Empty if the source is unavailable. IPython's magics become `pass`, so that line numbers stay."""
        without_magics = (
            line[: len(line) - len(line.lstrip())] + "pass\n" if line.lstrip().startswith(("%", "!")) else line
            for line in self.lines
        )
        for source in ("".join(self.lines), "".join(without_magics)):
            try:
                return ast.parse(source)
            except (SyntaxError, ValueError):
                continue
        return ast.Module([], [])

    def find_statement_path(self, line_number: int) -> list[ast.stmt]:
        """Return the statements that contain `line_number`, from the outermost inwards."""
        path: list[ast.stmt] = []
        bodies = [self.tree.body]
        while candidates := [node for body in bodies for node in body if contains_line(node, line_number)]:
            path.append(candidates[0])
            bodies = list(iter_bodies(candidates[0]))
        return path


class Edit(NamedTuple):
    """Replaces `statements`, which are consecutive, by `code`; or with `is_insertion`, puts `code` before them."""

    file: SourceFile
    statements: list[ast.stmt]
    code: str
    is_insertion: bool = False


class Assignment(NamedTuple):
    """A statement, and one call in it."""

    file: SourceFile
    statement: ast.stmt
    call: ast.Call

    def edit_call(self, update: Callable[[ast.Call], None], preamble: str = "") -> Edit:
        """Return the edit in which `update` has modified a copy of the call."""
        statement, call = deepcopy((self.statement, self.call))
        update(call)
        return Edit(self.file, [self.statement], preamble + format_statement(statement))


def contains_line(node: ast.stmt, line_number: int) -> bool:
    return node.lineno <= line_number <= (node.end_lineno or node.lineno)


def iter_bodies(statement: ast.stmt) -> Iterator[list[ast.stmt]]:
    for owner in (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        yield from filter(None, (getattr(owner, name, None) for name in ("body", "orelse", "finalbody")))


def get_callee_name(call: ast.Call) -> str:
    """The last part of the name: "Adam" for `torch.optim.Adam(...)`."""
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def iter_calls(nodes: Iterable[ast.AST], *names: str) -> Iterator[ast.Call]:
    for root in nodes:
        yield from (node for node in ast.walk(root) if isinstance(node, ast.Call) and get_callee_name(node) in names)


def set_keywords(call: ast.Call, /, **code_by_name: str | None) -> None:
    """Set each keyword argument to the given expression, or remove it for None."""
    keywords = {keyword.arg or id(keyword): keyword for keyword in call.keywords}
    for name, code in code_by_name.items():
        if code is None:
            keywords.pop(name, None)
        else:
            keywords[name] = ast.keyword(name, ast.parse(code, mode="eval").body)
    call.keywords = list(keywords.values())


def format_statement(statement: ast.stmt) -> str:
    """A long call gets one line for each argument."""
    code, call = ast.unparse(statement), getattr(statement, "value", None)
    if len(code) <= 100 or not isinstance(call, ast.Call) or not code.endswith(ast.unparse(call)):
        return code
    arguments = "".join(f"    {ast.unparse(argument)},\n" for argument in (*call.args, *call.keywords))
    return f"{code.removesuffix(ast.unparse(call))}{ast.unparse(call.func)}(\n{arguments})"


def collect_source_files(frame: FrameType | None) -> list[tuple[SourceFile, int]]:
    """Return each user frame's file and line from `frame` outwards, then earlier notebook cells, the latest first."""
    files: dict[str, SourceFile] = {}
    locations = []
    for user_frame in iter_user_frames(frame):
        filename = user_frame.f_code.co_filename
        locations.append((files.setdefault(filename, SourceFile.from_filename(filename)), user_frame.f_lineno))
    shell = get_ipython_shell()
    cell_filenames = [name for name in getattr(shell and shell.compile, "_filename_map", ()) if is_user_file(name)]
    for filename in reversed(cell_filenames[-_MAX_HISTORY_CELL_COUNT:]):
        if filename not in files:
            file = SourceFile.from_filename(filename)
            locations.append((file, len(file.lines)))
    return locations


def find_assignment(
    locations: list[tuple[SourceFile, int]], names: Iterable[str], accepts: Callable[[ast.stmt], bool] | None = None
) -> Assignment | None:
    """Find the call of one of `names` that most probably ran last: the nearest before a location, else after it."""
    names = tuple(names)
    for file, line_number in locations:
        if not any(name in line for line in file.lines for name in names):
            continue
        calls = sorted(iter_calls([file.tree], *names), key=lambda call: call.lineno)
        earlier = [call for call in calls if call.lineno <= line_number]
        for call in (*reversed(earlier), *calls[len(earlier) :]):
            statement = next((node for node in ast.walk(file.tree) if _is_statement_of(node, call)), None)
            if statement and (accepts is None or accepts(statement)):
                return Assignment(file, statement, call)
    return None


def _is_statement_of(node: ast.AST, call: ast.Call) -> TypeGuard[ast.stmt]:
    is_simple = isinstance(node, ast.stmt) and contains_line(node, call.lineno) and not any(iter_bodies(node))
    return is_simple and call in ast.walk(node)


def format_edits(edits: Iterable[Edit], format_filename: Callable[[str], str]) -> str:
    """Write each edit under a comment that gives its lines. The code has the indentation of those lines."""
    sections = []
    for edit in sorted(edits, key=lambda edit: (edit.file.filename, edit.statements[0].lineno, not edit.is_insertion)):
        first, last = edit.statements[0], edit.statements[-1]
        first_line = edit.file.lines[first.lineno - 1]
        indentation = first_line[: len(first_line) - len(first_line.lstrip())]
        # Other statements on the same lines, as in `loss.backward(); optimizer.step()`, must survive.
        before = first_line.encode()[: first.col_offset].decode().strip().removesuffix(";")
        after = edit.file.lines[(last.end_lineno or 0) - 1].encode()[last.end_col_offset :].decode().strip()
        code, filename = edit.code, format_filename(edit.file.filename)
        if edit.is_insertion:
            header = f"# Insert before line {first.lineno} of {filename}:"
        else:
            code = textwrap.indent(code, "    ") if before.endswith(":") else code
            after = after.removeprefix(";").strip() if after.startswith(";") else ""
            code = "\n".join(filter(None, [before, code, f"    {after}" if after and before.endswith(":") else after]))
            lines = (
                f"line {first.lineno}" if first.lineno == last.end_lineno else f"lines {first.lineno}-{last.end_lineno}"
            )
            header = f"# Replace {lines} of {filename} with:"
        sections.append(f"{header}\n{textwrap.indent(code, indentation)}")
    return "\n".join(sections)
