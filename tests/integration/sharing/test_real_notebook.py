"""Sanitizing the outputs of a real kernel."""

import json
import re

from nbconvert import HTMLExporter
from nbformat import v4

from tests.support.shared_notebooks import (
    HOST,
    RANDOM_TEXT,
    TOKEN,
    USER,
    create_display_cell,
    extract_all_text,
    sanitize_cells,
)


def test_real_outputs_are_sanitized(gpu, tmp_path):
    sources = [
        f'%%gpumem --name {USER}\nimport torch\nx = torch.ones(1 << 20, device="cuda")  # on {HOST}',
        '%%gpumem --name other\ny = torch.ones(1 << 21, device="cuda")',
        f"%gpumem_diff {USER} other",
        f'print("Linux {HOST} 6.1.0")\nopen("/home/{USER}/x" + "{TOKEN}"[:0])',
    ]
    message_types = {"stream", "display_data", "error"}
    with gpu.start_kernel(tmp_path) as kernel:
        runs = [kernel.run(source) for source in sources]
    cells = [
        v4.new_code_cell(
            source,
            outputs=[v4.output_from_msg(message) for message in run.messages if message["msg_type"] in message_types],
        )
        for source, run in zip(sources, runs, strict=True)
    ]
    cells[0] = create_display_cell(runs[0].report)
    copy, summary = sanitize_cells(tmp_path, *cells)
    assert TOKEN not in copy.cells[3].source
    copy.cells[2].source = copy.cells[3].source = ""
    assert not re.search(f"{USER}|{HOST}|{RANDOM_TEXT[:8]}", extract_all_text(copy))
    assert "No such file or directory: '~/x'" in extract_all_text(copy)
    assert "base64" not in json.dumps(copy.cells[2])
    assert "Report rebuilt from its masked recording: cell 1" in summary
    assert "data-gpumem-recording" in HTMLExporter().from_notebook_node(copy)[0]
