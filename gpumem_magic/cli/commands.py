"""The `gpumem-magic` command."""

import argparse
import codecs
import io
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from gpumem_magic import api, options
from gpumem_magic.cli.script_runner import OVER_BUDGET_STATUS, run_script
from gpumem_magic.errors import GpumemError
from gpumem_magic.printable import replace_unprintable
from gpumem_magic.report.html_output import render_page
from gpumem_magic.report.markdown import render_markdown
from gpumem_magic.trace.file import validate_output_path, write_atomically


def main(arguments: Sequence[str] | None = None) -> int:
    args = _create_parser().parse_args(arguments)
    for stream in (sys.stdout, sys.stderr) if args.handler is not _run_script else ():
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # the encoding of a Windows pipe lacks some characters
    try:
        args.handler(args)
        sys.stdout.flush()
    except BrokenPipeError:  # as with `| head`; the flush at exit would raise it again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except GpumemError as error:
        print(f"gpumem-magic: {error}", file=sys.stderr)
        return 1
    return 0


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("gpumem-magic", description="The GPU memory profiler that lives in the notebook.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    run = commands.add_parser(
        "run",
        help="record a script and exit with its status",
        epilog=f"The exit status is {OVER_BUDGET_STATUS} if the script exceeds --budget.",
        allow_abbrev=False,
    )
    options.add_record_options(run)
    run.add_argument("script", metavar="SCRIPT")
    run.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER)
    run.set_defaults(handler=_run_script)
    show = commands.add_parser(
        "show", help="show recordings, notebooks' reports, PyTorch snapshots, TensorFlow profiles"
    )
    show.add_argument("files", metavar="FILE", nargs="+")
    output_format = show.add_mutually_exclusive_group()
    output_format.add_argument("--json", action="store_true", help="print each summary as one line of JSON")
    output_format.add_argument("--markdown", action="store_true", help="print Markdown for an issue")
    output_format.add_argument("--html", metavar="OUT", help="write a page with the interactive reports")
    output_format.add_argument("--snapshot", metavar="OUT", help="write a pickle for PyTorch's memory viewer")
    show.set_defaults(handler=_show_recordings)
    explain = commands.add_parser("explain", help="explain an out-of-memory message or a whole log")
    explain.add_argument("file", nargs="?", default="-", metavar="FILE", help="default: - (standard input)")
    explain.add_argument("--json", action="store_true", help="print JSON")
    explain.set_defaults(handler=_explain_message)
    diff = commands.add_parser("diff", help="compare two recordings")
    diff.add_argument("files", nargs=2, metavar="FILE")
    diff.add_argument("--json", action="store_true", help="print JSON")
    diff.set_defaults(handler=_compare_recordings)
    fit = commands.add_parser("fit", help="check whether a recording fits a GPU")
    fit.add_argument("file", metavar="FILE")
    fit.add_argument("size", metavar="SIZE", nargs="+", action=options.JoinWords, help=options.SIZE_EXAMPLES)
    options.add_fit_options(fit, "FILE")
    fit.add_argument("--json", action="store_true", help="print JSON")
    fit.set_defaults(handler=_check_fit)
    share = commands.add_parser("share", help="copy a notebook without names, home directories and secrets")
    share.add_argument("notebook", metavar="NOTEBOOK")
    share.add_argument("-o", "--output", metavar="OUT", required=True, help="the path of the copy")
    share.set_defaults(handler=_sanitize_notebook)
    return parser


def _run_script(args: argparse.Namespace) -> None:
    run_script(
        args.script,
        args.arguments,
        args.limit,
        args.budget,
        args.save,
        is_full=args.full,
        simulates=not args.no_simulate,
    )


def _show_recordings(args: argparse.Namespace) -> None:
    recording_by_name = api.load_all(*args.files)
    recordings = list(recording_by_name.values())
    if args.snapshot:
        if len(recordings) > 1:
            raise GpumemError(
                f"--snapshot takes one recording, and there are {len(recordings)}; choose one, as in FILE#2"
            )
        validate_output_path(Path(args.snapshot))
        write_atomically(Path(args.snapshot), recordings[0].create_writer("snapshot"))
    elif args.html:
        page = render_page(*(recording.get_redacted_analysis() for recording in recordings))
        validate_output_path(Path(args.html))
        write_atomically(Path(args.html), lambda file: file.write(page.encode(errors="replace")))
    elif args.json:
        print("\n".join(json.dumps(recording.summary()) for recording in recordings))
    elif args.markdown:
        print("\n---\n\n".join(render_markdown(recording.get_redacted_analysis()) for recording in recordings))
    elif len(recordings) == 1:
        print(recordings[0])
    else:
        reports = (f"== {replace_unprintable(name)} ==\n{recording}" for name, recording in recording_by_name.items())
        print("\n\n".join(reports))


def _check_fit(args: argparse.Namespace) -> None:
    recording, other_batch = api.load(args.file), args.batch and api.load(args.batch)
    report = recording.fit(args.size, args.settings, other_batch=other_batch, batch_sizes=args.batch_sizes)
    print(json.dumps(report) if args.json else report)


def _compare_recordings(args: argparse.Namespace) -> None:
    comparison = api.diff(*args.files)
    print(json.dumps(comparison.summary()) if args.json else comparison)


def _sanitize_notebook(args: argparse.Namespace) -> None:
    from gpumem_magic.sharing.notebook_sanitizer import sanitize_notebook

    print(sanitize_notebook(Path(args.notebook), Path(args.output)))


def _explain_message(args: argparse.Namespace) -> None:
    source = sys.stdin.fileno() if args.file == "-" else args.file
    try:
        with open(source, "rb") as file:  # noqa: PTH123 - `source` may be a file descriptor
            # Windows PowerShell's `>` writes UTF-16.
            encoding = "utf-16" if file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
            text = io.TextIOWrapper(file, encoding, errors="replace").read(api.MAX_TEXT_LENGTH + 1)
    except OSError as error:
        raise GpumemError(f"cannot read {args.file}: {error.strerror}") from error
    explanation = api.explain(text)
    print(json.dumps(explanation) if args.json else explanation)
