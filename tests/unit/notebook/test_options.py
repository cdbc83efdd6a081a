from contextlib import suppress

import pytest
from hypothesis import given, strategies
from IPython.core.error import UsageError

from gpumem_magic.notebook import options
from gpumem_magic.sizes import get_known_gpus
from scripts import magics_reference


@pytest.mark.parametrize(
    "line",
    [
        '--limit "GTX 1660" --save C:\\runs\\a.gpumem',
        "--limit GTX 1660 --save=C:\\runs\\a.gpumem  # the laptop's",
        "—limit “GTX 1660”\u00a0–save 'C:\\runs\\a.gpumem'",
    ],
)
def test_pasted_options_are_normalized(line):
    args = options.RECORD.parse_line(line)
    assert (args.limit, args.save) == ("GTX 1660", "C:\\runs\\a.gpumem")


@pytest.mark.parametrize(
    "option_text", ["", "--quiet", "--limit 6 GiB --name 'a b'", "--limit RTX 2080 Ti", "--limit=0.5"]
)
@pytest.mark.parametrize("statement", ["train('--quiet',  x)", "g = f(1)", "-loss"])
def test_split_statement_preserves_statement(option_text, statement):
    assert options.split_statement(f"{option_text} {statement}") == (option_text, statement)


@given(
    strategies.lists(strategies.sampled_from(["--limit", "--name", "--quiet", "'", '"', "6GB", "#", "=", "-h", "\\"]))
)
def test_any_options_parse_or_raise_usage_error(words):
    with suppress(UsageError):
        assert set(vars(options.RECORD.parse_line(" ".join(words)))) >= {"name", "limit", "save", "quiet", "widget"}


def test_gpu_name_is_not_part_of_statement():
    assert {options.split_statement(f"--limit {gpu.name} train()")[1] for gpu in get_known_gpus()} == {"train()"}


def test_reference_page_is_current():
    """`python -m scripts.magics_reference` regenerates the page."""
    page = magics_reference.PAGE.read_text("utf-8")
    assert magics_reference.update_reference_page(page) == page
