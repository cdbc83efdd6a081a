"""`%gpumem_note`, `%gpumem_share` and `%gpumem_load`."""

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, line_cell_magic, line_magic, magics_class, no_var_expand
from IPython.display import DisplayHandle

from gpumem_magic import api
from gpumem_magic.importers.rank_files import expand_path
from gpumem_magic.notebook import options
from gpumem_magic.notebook.cell_recorder import update_on_note_change
from gpumem_magic.notebook.options import add_help, raise_as_usage_error
from gpumem_magic.recording import DEFAULT_ISSUE_DIRECTORY
from gpumem_magic.redaction.text import redact_text
from gpumem_magic.report.notes import format_notes

_MAX_DISPLAYED_REPORTS = 5
_NEXT_STEPS = (
    "Paste issue.md as the issue's text, and attach the other files. "
    "Names and secrets are redacted by pattern matching, so read it first."
)


def _split_paths(text: str) -> list[str]:
    """Split `text` only if every word is a path, because a single unquoted path can contain spaces."""
    words = text.split()
    return words if words and not expand_path(text) and all(map(expand_path, words)) else [text]


@magics_class
class SharingMagics(Magics):
    shell: InteractiveShell

    @no_var_expand
    @line_cell_magic
    @add_help(options.NOTE)
    def gpumem_note(self, line: str, cell: str | None = None) -> None:
        """Add a note to the last recording. With no text, list its notes."""
        option_text, text = options.split_note(line)
        args, text = options.NOTE.parse_line(option_text), f"{text}\n{cell or ''}".strip()
        with raise_as_usage_error():
            recording = api.find_recording(args.of, may_load=False)
            if args.undo:
                if text or args.delete is not None or args.edit is not None:
                    raise UsageError("--undo takes no text, and cannot be combined with --edit or --delete")
                recording.restore_note()
            elif args.delete is not None or args.edit is not None:
                if args.delete is None and not text:
                    raise UsageError("--edit needs the new text; --delete removes a note")
                recording.edit_note(args.edit or args.delete or 0, text if args.delete is None else "")
            elif text or args.at or args.step or args.layer:
                recording.note(text, at=args.at, step=args.step, layer=args.layer, device=args.device)
            else:
                recording.reset_note_numbers()  # later numbers refer to this list
                print(format_notes(recording.trace.notes).strip() or "There are no notes.")

    @line_magic
    @add_help(options.SHARE)
    def gpumem_share(self, line: str) -> None:
        """Write the files for an issue to a new directory: Markdown, an image, an HTML page and the recording."""
        args = options.SHARE.parse_line(line)
        with raise_as_usage_error():
            recording = api.find_recording(args.of)
            directory = recording.share(args.folder or DEFAULT_ISSUE_DIRECTORY, source=not args.no_source)
        names = ", ".join(sorted(path.name for path in directory.iterdir()))
        print(f"Wrote {names} to {redact_text(str(directory))}.\n{_NEXT_STEPS}")

    @line_magic
    @add_help(options.LOAD)
    def gpumem_load(self, line: str) -> None:
        """Show a recording, a job's ranks, the reports in a notebook or page, a PyTorch snapshot or a profile."""
        args = options.LOAD.parse_line(line)
        with raise_as_usage_error():
            recording_by_name = api.load_and_register(*_split_paths(args.file))
        for recording in list(recording_by_name.values())[-_MAX_DISPLAYED_REPORTS:]:
            handle = DisplayHandle()
            handle.display(recording)
            update_on_note_change(handle, recording)
        if len(recording_by_name) > 1:
            message = f"For %gpumem_fit --of and %gpumem_diff, the reports are named {', '.join(recording_by_name)}."
            if len(recording_by_name) > _MAX_DISPLAYED_REPORTS:
                message = f"The last {_MAX_DISPLAYED_REPORTS} are shown; FILE#NAME loads one. {message}"
            print(message)
