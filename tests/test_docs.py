"""Every example in the manual runs, and every link resolves. Examples are found by their fence language."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tests.support.machine import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The setup that the examples assume, in the kernel and as train.py.
PRELUDE = """import torch
model = torch.nn.Linear(64, 64).cuda()
optimizer = torch.optim.SGD(model.parameters())
batches = [torch.ones(8, 64)] * 3
def train():
    model(batches[0].cuda()).sum().backward()
train()
"""
# Commands that install packages or run tests or benchmarks. The test only checks that their files exist.
SKIPPED_COMMAND_PATTERN = re.compile(r"pip |micromamba |python (scripts/|-m (tests|benchmarks|scripts)\.)")


def parse_tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def find_examples(page, *languages):
    return [token.content for token in parse_tokens(page) if token.type == "fence" and token.info in languages]


def parametrize_pages(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if find_examples(page, language)], ids=lambda page: page.stem
    )


@pytest.fixture(scope="module")
def kernel(gpu, tmp_path_factory):
    with gpu.start_kernel(tmp_path_factory.mktemp("manual")) as new_kernel:
        assert new_kernel.run(PRELUDE).status == "ok"
        yield new_kernel


@parametrize_pages("python")
def test_python_examples_run(kernel, page):
    for code in find_examples(page, "python"):
        result = kernel.run(code)
        assert result.status == "ok", (code, result.tracebacks, result.printed)
        output_text = result.printed + "".join(display["data"].get("text/plain", "") for display in result.displays)
        assert "could not be drawn" not in output_text


@parametrize_pages("sh")
def test_shell_examples_run(gpu, page, tmp_path):
    (tmp_path / "train.py").write_text(PRELUDE)
    (tmp_path / "train.log").write_text(json.loads((ROOT / "tests/data/resnet18-oom.json").read_text())["message"])
    for name in ("train.ipynb", "theirs.ipynb"):
        shutil.copy(ROOT / "notebooks/keras.ipynb", tmp_path / name)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free_port = probe.getsockname()[1]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = gpu.with_variables(
        PATH=path, PET_MASTER_ADDR="127.0.0.1", PET_MASTER_PORT=str(free_port)
    ).get_environment()
    for command in "".join(find_examples(page, "sh")).replace("\\\n", "").splitlines():
        if SKIPPED_COMMAND_PATTERN.match(command):
            modules = re.findall(r"-m ((?:tests|benchmarks|scripts)\.[\w.]+)", command)
            names = [*re.findall(r"(scripts/\w+)\.py", command), *(module.replace(".", "/") for module in modules)]
            assert all((ROOT / name).is_dir() or (ROOT / f"{name}.py").exists() for name in names), command
        else:
            result = subprocess.run(command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
            assert result.returncode == 0, (command, result.stderr)


def test_all_code_is_in_tested_fences():
    """Indented blocks must contain output and not code, and every fence must have a known language."""
    blocks = [token for page in PAGES for token in parse_tokens(page) if token.type in ("code_block", "fence")]
    unchecked_blocks = [token for token in blocks if token.info not in ("python", "sh", "json", "text")]
    code_pattern = re.compile(r"%|import |with |gm\.|gpumem-magic |python |torchrun ")
    assert [
        token.content for token in unchecked_blocks if token.type == "fence" or code_pattern.match(token.content)
    ] == []


def test_internal_links_resolve():
    def list_anchors(page):
        tokens = parse_tokens(page)
        headings = (tokens[row + 1].content for row, token in enumerate(tokens) if token.type == "heading_open")
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken_links = []
    for page in PAGES:
        inline = [child for token in parse_tokens(page) for child in token.children or ()]
        for link in filter(None, (token.attrs.get("href") or token.attrs.get("src") for token in inline)):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if "://" not in link and not (target.exists() and (not anchor or anchor in list_anchors(target))):
                broken_links.append((page.name, link))
    assert broken_links == []
