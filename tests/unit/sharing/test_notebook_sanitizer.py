import getpass
import json
import re
import socket
import time
from dataclasses import fields, replace

import nbformat
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nbformat import v4

from gpumem_magic.analysis.trace_analysis import Analysis
from gpumem_magic.cli.commands import main
from gpumem_magic.importers.detection import read_traces
from gpumem_magic.importers.notebook import MAX_TEXT_BYTES
from gpumem_magic.report.html_output import build_mime_bundle
from gpumem_magic.report.notes import build_note_output
from gpumem_magic.sharing import notebook_editor
from gpumem_magic.sharing.change_log import ChangeLog
from gpumem_magic.trace.model import Note
from tests.support.machine import ROOT
from tests.support.shared_notebooks import (
    HEX,
    HOST,
    RANDOM_TEXT,
    TOKEN,
    USER,
    create_display_cell,
    create_stream_cell,
    extract_all_text,
    sanitize_cells,
)

WIDGET_VIEW_TYPE = "application/vnd.jupyter.widget-view+json"
(TRACE,) = read_traces(ROOT / "tests/data/standin-oom-v1.gpumem")


@pytest.mark.parametrize(
    "evidence",
    [
        f"/home/{USER}/x.py",
        f"file:///Users/{USER}",
        f"-I/nfs/home/{USER}/include",
        rf"C:\Users\Some {USER}\x",
        rf"'c:\\users\\{USER}\\x'",
        f"/mnt/c/Users/Some {USER}/x",
        f"?path=%2Fhome%2F{USER}%2Fx",
        f"c%3A%5CUsers%5CSome%20{USER}%5Cx",
        f"(base) {USER}@{HOST}:~/x$ ls",
        f"[{USER}@{HOST} x]$ ls",
        f"Linux {HOST} 5.15.0-91-generic #101 SMP",
        f"|    0   N/A  N/A   4242   C   ...e/{USER}/miniconda3/bin/python   1024MiB |",
        f"{HOST}:4242:4243 [0] NCCL INFO Bootstrap",
        f"  host      : {HOST}.example.org",
        f"Hostname: {HOST}",
        f"/data/users/{USER}/x and /global/homes/s/{USER}/x",
        rf"PS C:\Users\Some {USER}> dir",
        f"http://{HOST}:8888/lab?token=",
        f"vscode-notebook-cell://ssh-remote%2B{HOST}/lustre/home/{USER}",
        f"wandb: Currently logged in as: {USER}.",
    ],
)
def test_name_from_later_cell_is_masked_everywhere(tmp_path, evidence):
    names = [name for name in (USER, HOST) if name in evidence]
    copy, summary = sanitize_cells(
        tmp_path,
        create_stream_cell(f"by {names[0]}", source=f'open("/scratch/{names[-1]}/x")'),
        create_stream_cell(evidence),
    )
    assert copy.cells[0].source == 'open("/scratch/***/x")'
    assert not any(name in extract_all_text(copy) + summary for name in names)


def test_local_metadata_and_whoami_names_are_masked(tmp_path, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "max")
    monkeypatch.setattr(socket, "gethostname", lambda: f"{HOST}.example.org")
    cell = create_stream_cell(f"max {HOST} Placeholder {USER} root", source='a/max(load("/home/max/x"))')
    cell.metadata.executionInfo = {"user": {"displayName": "Some Placeholder", "userId": "0123456789"}}
    copy, summary = sanitize_cells(
        tmp_path, cell, create_stream_cell(f"{USER}\n", source="!whoami"), create_stream_cell("/home/root/x")
    )
    assert copy.cells[0].outputs[0].text == "*** *** *** *** root"
    assert copy.cells[0].source == 'a/max(load("~/x"))'
    assert copy.cells[0].metadata.executionInfo == {}
    assert "outside any path, string or comment: cell 1" in summary


@pytest.mark.parametrize(
    ("line", "secret"),
    [
        ('login("{}")', TOKEN),
        ('wandb.login(key="{}")', HEX),
        ("!wandb login {}", HEX),
        ("!ngrok config add-authtoken {}", f"{RANDOM_TEXT}_{RANDOM_TEXT[:9]}"),
        ('MY_KEY = "{}"', f"{RANDOM_TEXT}-_x"),
        ("password: {}", "placeholder9"),
        ('get("https://example.org/bot{}/send")', f"123456789:{RANDOM_TEXT[:35]}"),
        ('{{"username":"x","key":"{}"}}', HEX[:32]),
        ('Client("{}")', "sk-" + "ant-api03-" + RANDOM_TEXT),
        ("%env SERVICE_API_KEY={}", RANDOM_TEXT),
        ('connect(password="{}")', "Placeholder#1"),
        ("aws_secret_access_key = {}", f"/{RANDOM_TEXT[:20]}+{RANDOM_TEXT[:18]}"),
        ("!git clone https://me:{}@example.org/x", RANDOM_TEXT[:12]),
        ('get(url, auth=(user, "{}"))', RANDOM_TEXT[:12]),
        ('pay("{}")', "sk_" + "live_" + RANDOM_TEXT[:24]),
        ('mail("{}")', "SG" + f".{RANDOM_TEXT[:22]}.{(RANDOM_TEXT * 2)[:43]}"),
        ('use("{}")', "ey" + f"JhbGciOiJIUzI1NiJ9.eyJhIjoxfQ.{RANDOM_TEXT}"),
        ('pem = """-----BEGIN PRIVATE' + ' KEY-----\n{}\n-----END PRIVATE KEY-----"""', RANDOM_TEXT * 2),
    ],
)
def test_secret_is_masked_in_source_and_output(tmp_path, monkeypatch, line, secret):
    monkeypatch.delattr(socket, "socket")
    copy, summary = sanitize_cells(
        tmp_path, create_stream_cell(f"it is {secret}."), v4.new_code_cell(line.format(secret))
    )
    assert secret[-8:] not in extract_all_text(copy) + summary
    assert re.fullmatch(re.escape(line.format("\0")).replace("\0", r"[\w.-]{0,8}\*\*\*"), copy.cells[1].source)
    assert "Tokens, keys and passwords masked: cells 1, 2" in summary


def test_plain_word_is_masked_only_as_password(tmp_path):
    cell = create_stream_cell("test loss", source='connect(password="test")')
    copy, _ = sanitize_cells(tmp_path, cell, papermill={"parameters": {"db_password": "plain"}})
    assert (copy.cells[0].source, copy.cells[0].outputs[0].text) == ('connect(password="***")', "test loss")
    assert copy.metadata.papermill.parameters.db_password == "***"


ORDINARY_TEXT = f"""
tokenizer.pad_token = "[PAD]"; tokenizer.add_special_tokens({{"start_token": "<s>"}})
download(name, token=token, use_auth_token=True, api_key=args.api_key, password=password)
login(token=t5_token); HF_TOKEN=os.environ["HF_TOKEN"]
token = input("token: ").strip(); print("password:", password, "again")
frame = DataFrame(rows, columns=["token", "probability", "secret", "label"])
headers = {{"Authorization": f"Bearer {{token}}"}}; get(url, auth=(user, password))
!hf auth login --token $HF_TOKEN
show("data/home/img1.jpg", name="model.layer1.0.conv1.weight_orig")
ms_per_token=12.5 loss_per_token=0.123456789
Created wheel for x: size=1234 sha256={HEX}{HEX[:24]}
Resolved https://example.org/home/index to commit {HEX}
hf_hub_download("org/model"); hf_model_name_v2_large = 1; get("/api/users/all/"); open(f"/home/{{user}}/x")
<div id="sk-container-id-1" class="sk-estimator-id-12345678">
"""


def test_ordinary_code_and_output_are_unchanged(tmp_path):
    copy, _ = sanitize_cells(tmp_path, create_stream_cell(ORDINARY_TEXT, source=ORDINARY_TEXT))
    assert copy.cells[0].source == copy.cells[0].outputs[0].text == ORDINARY_TEXT


def test_hashes_are_masked_only_in_source(tmp_path):
    run_id = "123e4567-e89b-12d3-a456-426614174000"
    copy, _ = sanitize_cells(tmp_path, create_stream_cell(f"run {run_id} {HEX}", source=f'connect("{HEX[::-1]}")'))
    assert (copy.cells[0].source, copy.cells[0].outputs[0].text) == ('connect("***")', f"run {run_id} {HEX}")


def test_password_line_in_traceback_is_masked(tmp_path):
    cell = create_stream_cell('----> 3     "swordfish"\n', source='connect(\n  password=\n    "swordfish"\n)')
    copy, _ = sanitize_cells(tmp_path, cell)
    assert copy.cells[0].outputs[0].text == '----> 3     "***"\n'


def test_html_images_scripts_and_styles_are_unchanged(tmp_path):
    image_data = f"AAAA/max/home/max/{RANDOM_TEXT}"
    preserved_html = (
        f'<img style="max-width:9px" src="data:image/png;base64,{image_data}"><script>a/Math.max(b)</script>'
    )
    text_html = '<td title="max">max</td><td><span>/home/m</span><span>ax/x</span></td>'
    copy, summary = sanitize_cells(
        tmp_path, create_display_cell({"text/html": preserved_html + text_html, "image/png": image_data})
    )
    masked = '<td title="***">***</td><td><span>~</span><span>/x</span></td>'
    assert copy.cells[0].outputs[0].data == {"text/html": preserved_html + masked, "image/png": image_data}
    assert "Images and other encoded data: cell 1" in summary


def test_json_keys_are_masked(tmp_path):
    copy, _ = sanitize_cells(tmp_path, create_display_cell({"application/json": {USER: [f"/home/{USER}", 1]}}))
    assert copy.cells[0].outputs[0].data["application/json"] == {"***": ["~", 1]}


@pytest.mark.parametrize("unit", ["/", "/home/", "token=", "a@", "<script", "1_"])
def test_repetitive_line_takes_linear_time(tmp_path, unit):
    line, start_s = f"token={unit * (100_000 // len(unit))} /home/{USER}", time.process_time()
    sanitize_cells(tmp_path, create_stream_cell(line), create_display_cell({"text/html": line}))
    assert time.process_time() - start_s < 5


def test_widgets_are_removed_and_text_is_kept(tmp_path):
    view = {WIDGET_VIEW_TYPE: {"model_id": "1"}}
    state = {"application/vnd.jupyter.widget-state+json": {"1": {}}}
    copy, summary = sanitize_cells(tmp_path, create_display_cell(view | {"text/plain": "50%"}, view), widgets=state)
    assert [output.data for output in copy.cells[0].outputs] == [{"text/plain": "50%"}]
    assert "widgets" not in copy.metadata
    assert "Widget state removed: the notebook's metadata" in summary


def test_only_damaged_report_is_reduced_to_text(tmp_path):
    clean = build_mime_bundle(Analysis.from_trace(TRACE))
    page = clean["text/html"].replace('data-gpumem-recording="', 'data-gpumem-recording="!A')
    copy, summary = sanitize_cells(
        tmp_path,
        create_display_cell(clean),
        create_display_cell(clean | {"text/html": page, "text/plain": f"/home/{USER}"}),
    )
    assert [cell.outputs[0].data for cell in copy.cells] == [clean, {"text/plain": "~"}]
    assert "cannot be read: cell 2" in summary


@settings(max_examples=8)
@given(
    name=st.text("qxzjvk", min_size=7, max_size=10),
    is_token=st.booleans(),
    field=st.sampled_from(["name", "lines", "layers", "warnings", "environment", "notes"]),
    chunk_length=st.integers(1, 40),
    color_offset=st.integers(1, 12),
)
def test_secret_in_any_report_field_is_masked(tmp_path_factory, name, is_token, field, chunk_length, color_offset):
    secret, evidence = (name + RANDOM_TEXT[:27], "hf" + "_") if is_token else (name, "/home/")
    note = Note("1", 1, f"see\n{secret}")
    replacements = {
        "name": secret,
        "lines": [replace(line, text=f"load('{secret}')") for line in TRACE.lines],
        "layers": [replace(layer, name=layer.name and f"{secret}.{layer.name}") for layer in TRACE.layers],
        "warnings": [secret],
        "environment": TRACE.environment | {"place": secret},
        "notes": [note],
    }
    report = create_display_cell(build_mime_bundle(Analysis.from_trace(replace(TRACE, **{field: replacements[field]}))))
    text = f"{(evidence + secret)[:color_offset]}\x1b[31m{(evidence + secret)[color_offset:]}\n"
    cells = (
        report,
        create_display_cell(build_note_output(replace(TRACE, notes=[note]), note)),
        create_stream_cell(text[:chunk_length], text[chunk_length:]),
    )
    directory = tmp_path_factory.mktemp("planted")
    assert secret in extract_all_text(v4.new_notebook(cells=[report]))
    copy, _ = sanitize_cells(directory, *cells, papermill={"output_path": f"/scratch/{secret}/x"})
    assert name not in extract_all_text(copy)
    assert [trace.id for trace in read_traces(directory / "copy.ipynb")] == [TRACE.id]


def test_fixed_fields_exist():
    for owner, names in notebook_editor._FIXED_FIELDS.items():
        assert names <= {field.name for field in fields(owner)}


def test_editor_changes_every_string_except_identifiers():
    trace = replace(TRACE, name="run", notes=[Note("note-id", 1, "text")])
    edited = notebook_editor.NotebookEditor(lambda text, _kind: text.upper(), ChangeLog())._edit_value(trace)
    device = edited.devices[0]
    assert (edited.id, edited.notes[0].id) == (trace.id, "note-id")
    assert (device.source, device.framework, device.allocator.kind) == ("measured", "pytorch", "caching")
    assert (edited.name, edited.notes[0].text, device.name) == ("RUN", "TEXT", "CUDA:0")


EMPTY_NOTEBOOK = json.dumps(v4.new_notebook())


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (EMPTY_NOTEBOOK[:-9].encode(), "truncated"),
        (b"\x89PNG\r\n", "not a notebook"),
        (b'{"a": 1}', "not a version 4 notebook"),
        (b'{"cells": [{}, 1]}', "cell 2 is damaged"),
        (b'{"cells": ["\xe9"]}', "not in UTF-8"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(
            b'{"cells": [], "a": ' + b"[" * 2000 + b"]" * 2000 + b"}", "nested too deeply", id="deep-metadata"
        ),
        (MAX_TEXT_BYTES + 1, "larger than the limit"),
    ],
)
def test_invalid_input_is_rejected_in_one_line(tmp_path, capsys, content, reason):
    original, copy = tmp_path / "a.ipynb", tmp_path / "b.ipynb"
    if content is not None:
        with original.open("wb") as file:
            file.truncate(content) if isinstance(content, int) else file.write(content)
    assert main(["share", str(original), "-o", str(copy)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert reason in line.replace(str(original), "")
    assert not copy.exists()


@pytest.mark.parametrize("name", ["a.ipynb", "soft.ipynb", "hard.ipynb", "train.py"])
def test_input_and_unrelated_files_are_not_overwritten(tmp_path, capsys, name):
    original = tmp_path / "a.ipynb"
    for path in (original, tmp_path / "train.py"):
        path.write_text(EMPTY_NOTEBOOK)
    (tmp_path / "soft.ipynb").symlink_to(original)
    (tmp_path / "hard.ipynb").hardlink_to(original)
    assert main(["share", str(original), "-o", str(tmp_path / name)]) == 1
    assert "choose another name" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == EMPTY_NOTEBOOK


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_are_read(tmp_path, encoding):
    notebook = v4.new_notebook(cells=[create_stream_cell(f"é /home/{USER}")])
    (tmp_path / "a.ipynb").write_text(nbformat.writes(notebook), encoding, newline="\r\n")
    assert main(["share", str(tmp_path / "a.ipynb"), "-o", str(tmp_path / "b.ipynb")]) == 0
    assert nbformat.read(tmp_path / "b.ipynb", 4).cells[0].outputs[0].text == "é ~"


def test_large_copy_gets_preview_warning(tmp_path):
    _, summary = sanitize_cells(tmp_path, create_display_cell({"image/png": "A" * 2_100_000}))
    assert "may not preview" in summary
