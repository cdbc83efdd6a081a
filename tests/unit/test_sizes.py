"""Parsing of sizes and GPU names, as users type and paste them."""

import csv
import re
from fractions import Fraction
from importlib.resources import files

import pytest
from hypothesis import given, strategies

from gpumem_magic import SizeError
from gpumem_magic.sizes import GIB, MIB, find_gpu_name_end, get_known_gpus, parse_size

GPU_BYTES = 16 * GIB


@pytest.mark.parametrize(
    ("size_bytes", "spellings"),
    [
        (
            6 * GIB,
            ["6GB", "6 GiB", "6g", " 6  gb\r\n", "6\u00a0GB", "\uff16GB", "“6GB”", "6144M", "6144MiB", "6.GB", "6Gi"],
        ),
        (GIB // 2, ["512M", "0,5 GB", ".5G", "524288 kB", "536870912 bytes", "\ufeff512MB"]),
        (8 * GIB, [0.5, "0.5", "0,5", "50%", "50 %", "50,0%"]),
        (16 * GIB, [1, "1.0", "100%"]),
        (5754 * MIB, ["GTX 1660", '"gtx1660"', "NVIDIA GeForce GTX 1660", "GTX-1660 6 GB"]),
        (14912 * MIB, ["T4", "Tesla T4", "t4 16GB"]),
        (81034 * MIB, ["A100 80GB", "NVIDIA A100-SXM4-80GB", "a100 80g", "NVIDIA A100 80GB PCIe"]),
    ],
)
def test_equivalent_size_spellings(size_bytes, spellings):
    assert [parse_size(text).to_bytes(GPU_BYTES) for text in spellings] == [size_bytes] * len(spellings)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("6", "needs a unit, as in 6GB"),
        ("150%", "more than 100% of the GPU"),
        ("0", "must be greater than 0"),
        ("-2GB", "neither a size nor a known GPU"),
        ("nan", "neither a size nor a known GPU"),
        ("", "neither a size nor a known GPU"),
        ("1,024 MB", "thousands or decimals; write 1024MB"),
        ("RTX 30900", "the nearest is RTX 3090"),
        ("NVIDIA GeForce RTX 4070 ...", "truncated GPU name"),
        ("RTX 4090 16GB", "neither a size nor a known GPU"),
        ("RTX 3090 Laptop", "neither a size nor a known GPU"),
        ("Quadro RTX 6000", "neither a size nor a known GPU"),
        ("NVIDIA GH200 144G HBM3e", "neither a size nor a known GPU"),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "neither a size nor a known GPU"),
        ("4096", "needs a unit"),
        ("9" * 5000 + "GB", "at most 100 characters"),
    ],
    ids=lambda value: value[:12],
)
def test_invalid_size_error_names_cause(text, cause):
    with pytest.raises(SizeError, match=cause):
        parse_size(text)


@given(strategies.text() | strategies.text("0123456789.,% GMBigb-e"))
def test_any_text_gives_size_or_one_line_error(text):
    try:
        is_valid = parse_size(text).amount > 0
    except SizeError as error:
        is_valid = len(str(error).splitlines()) == 1
    assert is_valid


@pytest.mark.parametrize(
    ("expected_name", "spellings"),
    [
        ("RTX 4090 24GB", [4090, "4090", "rtx4090", "NVIDIA GeForce RTX 4090", "4090 24G"]),
        ("RTX 4090 Laptop 16GB", ["NVIDIA GeForce RTX 4090 Laptop GPU", "4090 mobile", "RTX 4090 Max-Q"]),
        ("RTX 4070 12GB", ["rtx4070", f"GPU 0: NVIDIA GeForce RTX 4070 (UUID: GPU-{'0' * 8}-{'0' * 27})"]),
        ("RTX 4070 Ti Super 16GB", ["NVIDIA GeForce RTX 4070 Ti SUPER", "4070tisuper"]),
        ("RTX 4060 Ti 8GB", ["4060ti", "NVIDIA GeForce RTX 4060 Ti"]),
        ("RTX 4060 Ti 16GB", ["4060 Ti 16GB", "4060ti16g", "RTX 4060 Ti (16 GB)"]),
        ("RTX 3050 Laptop 4GB", ["NVIDIA GeForce RTX 3050 Laptop GPU"]),
        ("RTX 3050 Laptop 6GB", ["NVIDIA GeForce RTX 3050 6GB Laptop GPU"]),
        ("GTX 1660 Ti 6GB", ["NVIDIA GeForce GTX 1660 Ti with Max-Q Design"]),
        ("A10 24GB", ["NVIDIA A10", "a10 24gb"]),
        ("A10G 24GB", ["NVIDIA A10G"]),
        ("A100 40GB", ["A100", "NVIDIA A100-PCIE-40GB", "A100 SXM 40GB"]),
        ("V100 32GB", ["Tesla V100-SXM2-32GB"]),
        ("H100 80GB", ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "H100 SXM5", "H100 SXM"]),
        ("RTX A4000 16GB", ["A4000", "NVIDIA RTX A4000"]),
        ("RTX 6000 Ada 48GB", ["NVIDIA RTX 6000 Ada Generation"]),
        ("RTX PRO 6000 96GB", ["NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "RTX PRO 6000 Max-Q"]),
        ("RTX PRO 6000 96GB", ["NVIDIA RTX PRO 6000 Blackwell Server Edition", "pro 6000"]),
        ("GH200 96GB", ["NVIDIA GH200 480GB", "gh200"]),
        ("B200 180GB", ["NVIDIA B200"]),
    ],
)
def test_gpu_name_spellings(expected_name, spellings):
    assert [parse_size(text).gpu_name for text in spellings] == [expected_name] * len(spellings)


def read_gpu_rows():
    return list(csv.DictReader(files("gpumem_magic").joinpath("gpus.csv").read_text().splitlines()))


def parse_quoted_mib(quote):
    """Return the smallest size that would be printed as the last size in `quote`."""
    if byte_count := re.search(r"\d{10,}", quote):
        return int(byte_count[0]) // MIB
    digits, unit = re.findall(r"([\d.]+) ?([GM])i?B", quote)[-1]
    if unit == "M":
        return int(float(re.sub(r"^(\d\d)\.(\d{3})$", r"\1\2", digits)))  # a dot can separate thousands
    return int((Fraction(digits) - Fraction(1, 2 * 10 ** len(digits.partition(".")[2]))) * 1024)


def test_gpu_sizes_match_their_sources():
    for row in read_gpu_rows():
        size_bytes = parse_size(f"{row['name']} {row['box_gib']}GB").to_bytes(0)
        assert size_bytes == parse_quoted_mib(row["seen_as"]) * MIB, row
        assert 0.9 < size_bytes / (int(row["box_gib"]) * GIB) < 0.996, row
        assert row["source"].startswith("https://") or row["source"] == "GitHub code search"
    assert len(get_known_gpus()) == len(read_gpu_rows())


def test_gpu_name_without_size_is_smallest_variant():
    for row in read_gpu_rows():
        assert parse_size(row["name"]).to_bytes(0) <= int(row["usable_mib"]) * MIB, row


@pytest.mark.parametrize("statement", ["train()", "gpu = f()", "_ = f()", "with a: f()", "-loss", "laptop(1)"])
def test_gpu_name_ends_before_statement(statement):
    for name in [gpu.name for gpu in get_known_gpus()] + ["NVIDIA GeForce RTX 4060 Laptop GPU", "4090"]:
        assert find_gpu_name_end(f"--limit {name} {statement}", len("--limit ")) == len(f"--limit {name}")
