import pytest

import gpumem_magic as gm
from tests.support.random_traces import LAYER_NAMES, build_trace


@pytest.fixture(scope="module")
def bundle():
    """The output for a trace with markup and a terminal escape in a layer name and a source line."""
    text = r"<script>alert(1)</script>$\broken$" + "\x1b[2J"
    return gm.Recording(build_trace([(512, 1)] * 2, ["", text, *LAYER_NAMES[2:]], text))._repr_mimebundle_()


def test_html_escapes_user_text(bundle):
    assert "&lt;script&gt;alert(1)" in bundle["text/html"]
    assert bundle["text/html"].count("<script") == bundle["text/html"].count("</script") == 1


def test_plain_text_has_no_terminal_escapes(bundle):
    assert "\x1b" not in bundle["text/plain"]
