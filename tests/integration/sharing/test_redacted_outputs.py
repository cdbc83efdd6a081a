"""Planted secrets, from a real `%%gpumem` cell to every output and file."""

import base64
import io
import json
import re
import zipfile
import zlib
from dataclasses import replace
from html import unescape
from pathlib import Path
from random import Random

import nbformat
import pytest
from nbformat import v4

import gpumem_magic as gm
from gpumem_magic.analysis.trace_analysis import Analysis
from gpumem_magic.cli.commands import main
from gpumem_magic.report.html_output import build_mime_bundle
from gpumem_magic.trace import file
from gpumem_magic.trace.model import SourceLine
from tests.support.generated_secrets import (
    PRELUDE,
    TEXT_TEMPLATES,
    find_leaks,
    generate_word,
    plant_all_secrets,
    plant_secrets,
)

PLANTED = plant_all_secrets(seed=1)
PLANTED_IN_NOTES = [plant_secrets(template, Random(seed)) for seed, template in enumerate(TEXT_TEMPLATES, 100)]
SECRETS = PLANTED.secrets + [value for planted in PLANTED_IN_NOTES for value in planted.secrets]
ALLOCATION = 'x = torch.ones(1 << 20, device="cuda")'
CELL = f"%%gpumem --save cell.gpumem\n{PLANTED.text}\n{ALLOCATION}"


def unpack_text(content):
    """Return all text in a file or an output, including embedded recordings and viewer data."""
    if content.startswith(b"PK"):
        return zipfile.ZipFile(io.BytesIO(content)).read("gpumem.json").decode()
    text = content.decode(errors="replace")
    texts = [unescape(re.sub(r"[A-Za-z\d+/=]{500,}", "", text))]
    for is_recording, encoded in re.findall(r'data-gpumem(-recording)?=\\?"([A-Za-z\d+/=]{100,})', text):
        packed = base64.b64decode(encoded)
        texts.append(unpack_text(packed if is_recording else zlib.decompress(packed)))
    return "\n".join(texts)


def read_text(*paths):
    return "\n".join(unpack_text(path.read_bytes()) for path in paths)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("redaction")


@pytest.fixture(scope="module")
def kernel(gpu, directory):
    with gpu.with_variables(LOGNAME="carol").start_kernel(directory) as started:
        assert started.run(f"import torch\n{PRELUDE}").status == "ok"
        yield started


def run_cell(kernel, source):
    cell = kernel.run(source)
    assert cell.status == "ok", (cell.tracebacks, cell.printed)
    return cell


def test_outputs_and_files_contain_no_secret(kernel, directory):
    cells = [run_cell(kernel, CELL)]
    cells += [run_cell(kernel, f"gm.last().note({planted.text!r})") for planted in PLANTED_IN_NOTES[-5:]]
    cells.append(run_cell(kernel, "%gpumem_share issue"))
    run_cell(kernel, "for suffix in ('gpumem', 'html', 'pickle'): gm.last().save(f'saved.{suffix}')")
    outputs = [
        unpack_text(json.dumps([message["content"] for message in cell.messages[2:]]).encode()) for cell in cells
    ]
    paths = [*(directory / "issue").iterdir(), *directory.glob("saved.*"), directory / "cell.gpumem"]
    assert len(paths) == 8
    assert "def connect(password=" in outputs[0]
    assert "def connect(password=" in read_text(directory / "issue/recording.zip")
    assert find_leaks(SECRETS, "\n".join(outputs) + read_text(*paths)) == []


@pytest.mark.parametrize("location", ["earlier_cell", "module"])
def test_quoted_line_is_redacted_in_its_file_context(kernel, directory, location):
    secret = generate_word(Random(location))
    source = (
        "import torch\ndef allocate():\n    return dict(\n        password=(\n"
        f'            "{secret}", torch.ones(1 << 20, device="cuda")\n        )\n    )'
    )
    (directory / "helper.py").write_text(source)
    run_cell(kernel, source if location == "earlier_cell" else "from helper import allocate")
    output = unpack_text(json.dumps(run_cell(kernel, "%%gpumem\nresult = allocate()").report).encode())
    assert "torch.ones(1 << 20" in output
    assert secret not in output


def test_no_source_drops_dict_keys_and_the_user_name(kernel, directory):
    keys = variable_key, module_key, history_key = [generate_word(Random(seed)) for seed in (201, 202, 203)]
    run_cell(
        kernel,
        f"""
from torch import nn
class CarolNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.carol_encoder = nn.Sequential(nn.Linear(512, 512), nn.ReLU())
        self.heads = nn.ModuleDict({{name: nn.Linear(512, 512) for name in [{module_key!r}, "other"]}})
    def forward(self, x):
        return sum(head(self.carol_encoder(x)) for head in self.heads.values())
models = {{{variable_key!r}: CarolNet().cuda()}}
optimizer = torch.optim.SGD(next(iter(models.values())).parameters())
history = {{{history_key!r}: {{48213: []}}}}
""",
    )
    run_cell(
        kernel,
        f"""%%gpumem
for step in range(12):
    out = models[{variable_key!r}](torch.ones(4096, 512, device="cuda"))
    out.sum().backward()
    optimizer.step()
    history[{history_key!r}][48213].append(out.detach())
""",
    )
    run_cell(kernel, f"gm.last().note('here', layer='models.{variable_key}.heads')")
    run_cell(kernel, "%gpumem_share with-source\n%gpumem_share --no-source no-source")
    private = [*keys, "[48213]", "carol_encoder", "CarolNet"]
    with_source, no_source = (read_text(*(directory / name).iterdir()) for name in ("with-source", "no-source"))
    assert [word for word in private if word not in with_source] == []
    assert [word for word in [*private, "carol"] if word.lower() in no_source.lower()] == []

    original, masked = (gm.load(directory / name / "recording.zip") for name in ("with-source", "no-source"))
    names = [layer.name for layer in masked.analysis.trace.layers]
    assert "models.<key 1>.***_encoder.0" in names
    assert len(set(names)) == len(names)
    findings = [recording.summary()["findings"] for recording in (original, masked)]
    assert [finding["cause"] for finding in findings[1]] == [finding["cause"] for finding in findings[0]]
    assert any(re.match(r"history\[<key \d+>\]", finding["holder"] or "") for finding in findings[1])


def create_unredacted_trace():
    """Return a trace as a release with fewer redaction rules would have stored it."""
    with (Path(__file__).parents[2] / "data/standin-oom-v2.gpumem").open("rb") as opened:
        trace = file.read_trace(opened)
    lines = [SourceLine("In[9]", number, text) for number, text in enumerate(PLANTED.text.split("\n"), 1)]
    cell_lines = list(range(len(trace.lines), len(trace.lines) + len(lines)))
    return replace(trace, lines=trace.lines + lines, cell_lines=cell_lines)


def test_stored_recording_is_redacted_on_load(tmp_path):
    (tmp_path / "old.gpumem").write_bytes(file.serialize_trace(create_unredacted_trace()))
    assert len(find_leaks(PLANTED.secrets, read_text(tmp_path / "old.gpumem"))) == len(PLANTED.secrets)
    output_directory = gm.load(tmp_path / "old.gpumem").share(tmp_path / "issue")
    assert find_leaks(PLANTED.secrets, read_text(*output_directory.iterdir())) == []


@pytest.mark.parametrize("location", ["source", "markdown", "stream", "report"])
def test_share_command_masks_every_secret(tmp_path, capsys, location):
    texts = [PLANTED.text, *(planted.text for planted in PLANTED_IN_NOTES)]
    if location == "stream":  # a hash or an ID with no name is not a secret in an output
        texts[0] = re.sub(r'service.use\("[\da-f-]+"\)', "", texts[0])
    create_cell = {
        "source": v4.new_code_cell,
        "markdown": v4.new_markdown_cell,
        "stream": lambda text: v4.new_code_cell(outputs=[v4.new_output("stream", text=text)]),
    }
    if location == "report":
        bundle = build_mime_bundle(Analysis.from_trace(create_unredacted_trace()))
        cells = [v4.new_code_cell(outputs=[v4.new_output("display_data", bundle)])]
    else:
        cells = list(map(create_cell[location], texts))
    original, copy = tmp_path / "original.ipynb", tmp_path / "copy.ipynb"
    nbformat.write(v4.new_notebook(cells=cells), original)
    assert main(["share", str(original), "-o", str(copy)]) == 0
    assert len(find_leaks(SECRETS, read_text(original))) > 100
    assert find_leaks(SECRETS, read_text(copy) + capsys.readouterr().out) == []
