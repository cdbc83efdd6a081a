"""Parsing OOM messages in pasted text and logs."""

import html
import json
import textwrap
from itertools import zip_longest

import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpumem_magic as gm
from tests.support.helpers import GIB, MIB
from tests.support.importer_files import CORPUS
from tests.support.machine import ROOT

MESSAGE = json.loads((ROOT / "tests/data/resnet18-oom.json").read_text())["message"]
LEGACY_TEMPLATE = (
    "CUDA out of memory. Tried to allocate {} (GPU 0; {} total capacity; {} already allocated; {} free; {})"
)
PREFIXES = [
    "> ",
    "    ",
    "[rank3]: ",
    "(Worker pid=4711) ",
    "trainer_1  | ",
    "ERROR 04-01 23:46:56 [engine.py:160] ",
    "2026-03-01T10:11:12.123456Z ",
    "2026-03-01 10:11:12,123 - ERROR - ",
    "gpu-node12: ",
    "7: ",
    "E   ",
    "│ ",
    "# ",
    "12.5s 45 ",
    "Jan  4 12:00:01 node python[123]: ",
    "[1,0]<stderr>:",
    "E0104 12:00:01.123456 4711 ",
]


def create_pasted_variants(text, width, prefix):
    lines = [part for line in text.splitlines() for part in textwrap.wrap(line, width, break_long_words=False)]
    hard_wrapped = "\n".join(
        line[start : start + width] for line in text.splitlines() for start in range(0, len(line), width)
    )
    return [
        "\r\n".join(prefix + line for line in lines),
        "\n".join(f"\x1b[0;31m{prefix}{line}\x1b[0m" for line in lines),
        hard_wrapped,
        json.dumps(text),
        json.dumps(json.dumps("\n".join(f"│ {line} │" for line in lines))),
        json.dumps([f"{line}\n" for line in lines], indent=1),
        "\n".join(f"| {line:{width}} |" for line in lines),
        "<br>".join(lines),
        html.escape(text).replace(" ", "\u00a0"),
        f"Epoch 3: 12%|█▏   | 12/100\r{text}\nDone.",
        text.encode("utf-16"),
    ]


def load_corpus():
    path = CORPUS / "oom_messages.jsonl"
    if not path.exists():
        pytest.skip("GPUMEM_CORPUS has no messages")
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


@pytest.mark.needs_corpus
@pytest.mark.parametrize(("width", "prefix"), list(zip(range(50, 140, 5), PREFIXES, strict=False)))
def test_corpus_messages_give_expected_fields_and_cause(width, prefix):
    for case in load_corpus():
        for text in [case["text"], *create_pasted_variants(case["text"], width, prefix)]:
            explanation = gm.explain(text)
            assert explanation["fields"] == case["fields"], text
            assert explanation["cause"] in (case["cause"], *case["also_defensible"]), text


@given(st.integers(20, 200), st.sampled_from(PREFIXES))
def test_wrapping_and_prefixes_are_ignored(width, prefix):
    for text in create_pasted_variants(MESSAGE, width, prefix):
        assert gm.explain(text) == gm.explain(MESSAGE), text


def test_truncated_message_gives_no_wrong_field():
    all_fields = gm.explain(MESSAGE)["fields"]
    for end in range(len("CUDA out of memory"), len(MESSAGE)):
        assert gm.explain(MESSAGE[:end])["fields"].items() <= all_fields.items()
    for start in range(MESSAGE.index("is allocated by")):
        if MESSAGE[start - 1] == " ":
            assert gm.explain(MESSAGE[start:])["fields"].items() <= all_fields.items()


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        (("68.00 MiB", "10.76 GiB", "9.51 GiB", "65.12 MiB", "269.19 MiB cached"), "working_set_too_big"),
        (("2.00 MiB", "7.79 GiB", "6.39 GiB", "6.44 MiB", "6.48 GiB reserved in total"), "working_set_too_big"),
        (
            ("198.00 MiB", "24.00 GiB", "3.82 GiB", "17.67 GiB", "24.00 GiB allowed; 4.00 GiB reserved in total"),
            "driver_refused_with_free_memory",
        ),
        (("198.00 MiB", "24.00 GiB", "3.82 GiB", "17.67 GiB", "4.10 GiB allowed; 4.00 GiB reserved in total"), "cap"),
        (("1.00 GiB", "8.00 GiB", "3.00 GiB", "100.00 MiB", "7.00 GiB reserved in total"), "fragmentation"),
        (("1.00 GiB", "8.00 GiB", "3.00 GiB", "100.00 MiB", "3.10 GiB reserved in total"), "other_process"),
    ],
)
def test_cause_and_breakdown_follow_from_sizes(sizes, cause):
    explanation = gm.explain(LEGACY_TEMPLATE.format(*sizes))
    assert explanation["cause"] == cause
    assert sum(explanation["breakdown"].values()) == explanation["fields"]["total"]


@given(st.lists(st.integers(0, 100 * GIB), min_size=5, max_size=5), st.text(max_size=30))
def test_any_sizes_get_an_explanation(sizes, noise):
    formatted_sizes = [f"{size_bytes / MIB:.2f} MiB" for size_bytes in sizes]
    explanation = gm.explain(LEGACY_TEMPLATE.format(*formatted_sizes[:4], f"{formatted_sizes[4]} cached") + noise)
    assert explanation["fields"]["requested"] == pytest.approx(sizes[0], abs=MIB / 100)
    assert explanation["cause"] in str(explanation)
    assert explanation["next_step"]


def test_last_complete_message_in_log_is_used():
    noise = "step 1234: loss 0.25, 12.5 GiB free on disk [GPU 1; ok]\n" * 30_000
    early = LEGACY_TEMPLATE.format("9.00 GiB", "8.00 GiB", "0 bytes", "7.00 GiB", "0 bytes cached")
    log = f"{early}\n{noise}{MESSAGE}\n{noise}Job failed: {MESSAGE[:50]}\nRuntimeError: CUDA error: out of memory"
    assert gm.explain(log) == gm.explain(MESSAGE)


def test_lines_after_message_are_ignored():
    truncated = MESSAGE[: MESSAGE.index(" GPU")]
    for suffix in ("disk: 500.00 GB free, 3.00 GB cached, 5.00 GiB allowed", "worker is killed by signal: Killed."):
        for text in (MESSAGE, truncated):
            assert gm.explain(f"{text}\n{suffix}") == gm.explain(text)
    assert gm.explain("\n".join([MESSAGE, *[truncated] * 16])) == gm.explain(MESSAGE)


def test_interleaved_ranks_are_separated():
    first = LEGACY_TEMPLATE.format("9.00 GiB", "8.00 GiB", "0 bytes", "7.00 GiB", "0 bytes cached")
    pairs = zip_longest(textwrap.wrap(first, 50), textwrap.wrap(MESSAGE, 50), fillvalue="")
    assert gm.explain(
        "".join(f"[rank1]: {first_line}\n[rank0]: {second_line}\n" for first_line, second_line in pairs)
    ) == gm.explain(MESSAGE)


@pytest.mark.parametrize(
    "unit",
    ["1", "[", "\\", "a1" * 30 + "\n", "&#" + "1" * 5_000, "[rank1]: memory\n", MESSAGE],
    ids=lambda unit: unit[:10],
)
def test_repetitive_log_takes_linear_time(unit):
    """In quadratic time, this test would not finish."""
    assert gm.explain(f"{unit * (1_000_000 // len(unit))}\n{MESSAGE}") == gm.explain(MESSAGE)


@pytest.mark.parametrize(
    ("text", "cause", "requested"),
    [
        (
            "E0104 12:00:01.1 77 a.cc:1] gpu_async_0 cuMemAllocAsync failed to allocate 500000000 bytes\n"
            " Reported by CUDA: Free memory/Total memory: 1000000/8000000000\n"
            "E0104 12:00:01.2 77 a.cc:2] Stats: Limit: 0\nInUse: 1000000000\nOOM when allocating tensor with shape[5]",
            "other_process",
            500_000_000,
        ),
        ("RESOURCE_EXHAUSTED: Failed to allocate request for 1.00MiB (1048570B) on device", "undetermined", 1_048_570),
        ("RESOURCE_EXHAUSTED: Out of memory allocating 1000 bytes.", "host_ram", 1_000),
        ("OutOfMemoryError: Out of memory allocating 512 bytes (allocated so far: 0 bytes).", "undetermined", None),
        ("allocation failed with OOM on device 0 while trying to allocate 4096 bytes", "not_fatal_warning", 4_096),
        ("cuMemAlloc failed: out of memory", "undetermined", None),
        ("OOM when allocating tensor with shape[7,7]", "undetermined", None),
    ],
)
def test_rare_message_formats(text, cause, requested):
    explanation = gm.explain(text)
    assert (explanation["cause"], explanation["fields"].get("requested")) == (cause, requested)
    assert "unknown" not in explanation["message"]


def test_other_processes_are_inferred():
    def explain_with(free, processes):
        return gm.explain(
            f"CUDA out of memory. Tried to allocate 1.00 GiB. GPU 0 has a total capacity of 4.00 GiB of which {free} "
            f"is free. {processes} 2.00 GiB is allocated by PyTorch, and 0 bytes is reserved by PyTorch"
        )

    in_container = explain_with(
        "0.25 GiB", "Process 1 has 2.00 GiB memory in use. Process 2 has 2.25 GiB memory in use."
    )
    assert in_container["breakdown"]["context and libraries"] == GIB // 4
    assert explain_with("0.75 GiB", "this process has 2.75 GiB memory in use.")["cause"] == "working_set_too_big"
    assert explain_with("0.75 GiB", "")["also_fits"] == ["other_process"]


def test_pool_on_unknown_gpu_suggests_other_process():
    log = "Allocator (GPU_0_bfc) ran out of memory trying to allocate 1.00GiB\nLimit: 2000000000\nInUse: 1900000000"
    assert "another process held the rest" in gm.explain(log)["message"]


def test_nearly_empty_job_is_not_too_big():
    text = "XPU out of memory. Tried to allocate 5.00 GiB (GPU 0; 16.00 GiB total capacity; 0 bytes already allocated; "
    assert "working_set_too_big" not in str(gm.explain(text + "0 bytes reserved in total by PyTorch)"))


@pytest.mark.parametrize(
    "text",
    [
        "ValueError: shapes do not match",
        "AttributeError: module 'torch' has no attribute 'OutOfMemoryError'",
        "NameError: name 'ResourceExhaustedError' is not defined",
        "ResourceExhausted: 429 RESOURCE_EXHAUSTED: Quota exceeded",
        "java.lang.OutOfMemoryError: Java heap space",
        "OperationalError: out of memory",
        "ZstdError: failed to allocate memory",
        "ValueError: tried to allocate 5 beds, with a total capacity of 4; no bin for 1; currently allocated: 3",
    ],
)
def test_text_without_oom_message_is_rejected(text):
    with pytest.raises(gm.GpumemError, match="no out-of-memory message"):
        gm.explain(text)
