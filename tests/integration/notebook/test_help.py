"""Help and tab completion, which are generated from the parsers."""

import pytest

from gpumem_magic.notebook import options


def test_every_magic_has_a_parser(kernel):
    names = kernel.evaluate("[name for name in get_ipython().magics_manager.magics['line'] if 'gpumem' in name]")
    assert sorted(names) == sorted(parser.prog.lstrip("%") for parser in options.PARSERS)


@pytest.mark.parametrize("parser", options.PARSERS, ids=lambda parser: parser.prog)
def test_help_shows_usage(kernel, parser):
    assert parser.format_usage_line() in kernel.get_help(parser.prog)


def test_help_describes_options(kernel):
    assert "simulate a GPU of this size" in kernel.get_help("%%gpumem")


def test_tab_completes_options_gpus_and_recordings(kernel):
    kernel.run("%gpumem --quiet --name tabby step()\n%gpumem --quiet --name 'two words' step()")
    expected = {
        "%%gpumem --li": ["%%gpumem --limit"],
        "%%gpumem --limit=t": ["%%gpumem --limit=T4 16GB"],
        "%gpumem_fit GTX 1660 T": ["%gpumem_fit GTX 1660 Ti 6GB"],
        "%gpumem_fit T4 --of ta": ["%gpumem_fit T4 --of tabby"],
        "%gpumem_diff tabby tw": ['%gpumem_diff tabby "two words"'],
        "%gpumem_limit o": ["%gpumem_limit off"],
        "%gpumem_note --at pe": ["%gpumem_note --at peak"],
        "%%gpumem\noptimiz": ["%%gpumem\noptimizer"],
    }
    assert {line: kernel.complete(line) for line in expected} == expected
