"""Which parts of layer names and variable paths `--no-source` replaces."""

from dataclasses import replace
from pathlib import Path

import pytest

from gpumem_magic.importers.detection import read_traces
from gpumem_magic.sharing.dict_keys import DictKeyMasker
from gpumem_magic.trace.model import Layer, SourceLine

(TRACE,) = read_traces(Path(__file__).parents[2] / "data/standin-oom-v2.gpumem")


def create_masker(kinds, source=""):
    layers = [Layer("", ""), *(Layer(name, kind) for name, kind in kinds.items())]
    return DictKeyMasker(replace(TRACE, layers=layers, lines=[SourceLine("In[1]", 1, source)]))


@pytest.mark.parametrize(
    ("kinds", "source", "expected"),
    [
        ({"net": "Net", "net.fc": "Linear"}, "", "net.fc"),
        ({"nets.0": "Net", "nets.1": "Net"}, "", "nets.1"),
        ({"nets.48213": "Net"}, "", "nets.<key 1>"),
        ({"nets.Jane Doe": "Net", "nets.Jane Doe.fc": "Linear"}, "", "nets.<key 1>.fc"),
        ({"nets.a (replaced)": "Net", "nets.a (replaced).fc": "Linear"}, "", "nets.<key 1> (replaced).fc"),
        ({"net": "Net", "net.heads": "ModuleDict", "net.heads.a": "Linear"}, "", "net.heads.<key 1>"),
        ({"net": "Sequential", "net.a": "Linear"}, 'Sequential(OrderedDict([("a", layer)]))', "net.<key 1>"),
        ({"agent.policy": "Net"}, "agent.policy(x)", "agent.policy"),
        ({"agent.policy": "Net"}, "", "agent.<key 1>"),
        ({"gradient_tape.loss.mul": "name scope"}, "", "gradient_tape.loss.mul"),
    ],
)
def test_layer_name(kinds, source, expected):
    assert create_masker(kinds, source).mask_layer_name(list(kinds)[-1]) == expected


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("history['a']['b'].grad", "history[<key 1>][<key 2>].grad"),
        ("history[\"it's].x\"]['a'][-7]", "history[<key 1>][<key 2>][<key 3>]"),
        ("Out[3]['a']", "Out[3][<key 1>]"),
        ("alias.embeddings.a", "alias.embeddings.<key 1>"),
        ("the last traceback", "the last traceback"),
    ],
)
def test_variable_path(path, expected):
    assert create_masker({"net": "Net", "net.embeddings": "ParameterDict"}).mask_variable_path(path) == expected
