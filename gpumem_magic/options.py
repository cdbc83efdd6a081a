"""The options that the magics and the command line share.

A magic accepts a value of several unquoted words, so it passes `value_options` for `add_argument`.
"""

import argparse
from typing import Any

SIZE_EXAMPLES = '6GB, 0.5, 50%% or "GTX 1660"'


class JoinWords(argparse.Action):
    """Joins the words of a value, so that `--limit GTX 1660` needs no quotation marks."""

    def __call__(self, _parser: object, namespace: argparse.Namespace, values: object, _option: object = None) -> None:
        setattr(namespace, self.dest, " ".join(values) if isinstance(values, list) and values else None)


def add_record_options(parser: argparse.ArgumentParser, **value_options: Any) -> None:
    parser.add_argument("--limit", metavar="SIZE", help="simulate a GPU of this size while recording", **value_options)
    parser.add_argument(
        "--budget", metavar="SIZE", help="fail, after the report, if the code needs more than this", **value_options
    )
    parser.add_argument("--save", metavar="FILE", help="write the recording to a .gpumem file and keep it up to date")
    parser.add_argument("--full", action="store_true", help="detail every step of a long run, which is slower")
    parser.add_argument(
        "--no-simulate",
        action="store_true",
        help="never run the model's forward again on a copy; no projection or plan",
    )


def add_fit_options(parser: argparse.ArgumentParser, recording_metavar: str, **value_options: Any) -> None:
    parser.add_argument(
        "--settings", metavar="S", help="allocator settings, such as expandable_segments:True", **value_options
    )
    parser.add_argument(
        "--batch",
        metavar=recording_metavar,
        help="a recording of the same code at another batch size; finds the largest batch size that fits",
    )
    parser.add_argument(
        "--batch-sizes",
        metavar=("N", "M"),
        nargs=2,
        type=int,
        help="the two recordings' batch sizes, if they cannot be inferred from the input shapes",
    )
