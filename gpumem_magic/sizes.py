"""Parsing and formatting of memory sizes, and the table of known GPUs."""

import csv
import difflib
import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from gpumem_magic.errors import SizeError

MIB = 1 << 20
GIB = 1 << 30
QUOTES = "\"'`“”„‘’«»"

_MAX_TEXT_LENGTH = 100
_AMOUNT = re.compile(r"(?P<number>\d+[.,]?\d*|[.,]\d+) ?(?P<unit>%|b|bytes?|[kmgt](?:i?b|i)?)?")
_GPU_LIST_ENTRY = re.compile(r"GPU \d+: (?P<name>[^(]+) \(UUID: [\w-]+\)")  # a line of `nvidia-smi -L`
# Applied in order to a lowercase GPU name, so that every spelling of it gives one key.
_NAME_REWRITES = (
    (r"[\s_()-]", ""),
    (r"(?:maxq)?(?:workstation|server)(?:edition)?|(?<=blackwell)maxq|(?<=pro\d000)maxq", ""),
    (r"laptop(?:gpu)?|mobile|(?:with)?maxq(?:design)?", "laptop"),
    (r"nvidia|geforce|tesla|quadro|[gr]tx|blackwell|generation|sxm\d?(?=\d\d|$)|pcie|hbm\de?", ""),
    (r"(?<=\d)gi?b", "g"),
    (r"^gh200(?:120|480)g", "gh200"),  # the size in this name is the CPU's memory
)
_FIRST_CAPABILITY_WITH_LAPTOP_SIZES = 8  # earlier laptop GPUs have the memory of the desktop GPU with their name
_FORMAT_HINT = 'pass a size such as 6GB, 512M, 0.5, 50% or "GTX 1660"'


class GpuSpec(NamedTuple):
    size_bytes: int  # usable by CUDA
    name: str = ""
    capability_major: int | None = None

    def __str__(self) -> str:
        size = format_bytes(self.size_bytes)
        return f"the {self.name} ({size})" if self.name else f"a GPU with {size}"


@dataclass(frozen=True)
class Size:
    """A number of bytes, or a fraction of a GPU whose size may not be known yet."""

    amount: Fraction
    is_fraction: bool = False
    gpu_name: str = ""
    capability_major: int | None = None

    def to_bytes(self, gpu_bytes: int) -> int:
        return int(self.amount * gpu_bytes if self.is_fraction else self.amount)

    def to_gpu_spec(self, gpu_bytes: int) -> GpuSpec:
        return GpuSpec(self.to_bytes(gpu_bytes), self.gpu_name, self.capability_major)

    def __str__(self) -> str:
        if self.is_fraction:
            return f"{float(self.amount) * 100:.4g}% of the GPU"
        return format_bytes(int(self.amount)) + (f" ({self.gpu_name})" if self.gpu_name else "")


def format_bytes(size_bytes: int | None) -> str:
    if size_bytes is None:
        return "unknown"
    for unit_bytes, unit, decimals in ((GIB, "GiB", 2), (MIB, "MiB", 1), (1024, "KiB", 1)):
        if abs(size_bytes) >= unit_bytes:
            return f"{size_bytes / unit_bytes * (1 + 1e-14):.{decimals}f} {unit}"  # rounds half up, as in the viewer
    return f"{size_bytes} B"


def parse_size(value: str | float) -> Size:
    """Parse `6GB`, `6 GiB`, `512M`, `0.5`, `50%` or a GPU name. Every unit is binary."""
    text = " ".join(unicodedata.normalize("NFKC", str(value)).split()).strip(QUOTES + " \ufeff\u200b")
    if entry := _GPU_LIST_ENTRY.fullmatch(text):
        text = entry["name"]
    if len(text) > _MAX_TEXT_LENGTH:
        raise SizeError(f"a size has at most {_MAX_TEXT_LENGTH} characters; {_FORMAT_HINT}")
    if gpu_size := _load_gpu_sizes().get(_normalize_gpu_name(text)):
        return gpu_size
    amount = _AMOUNT.fullmatch(text.lower())
    if not amount:
        if re.search(r"(?i)nvidia.*\.\.\.$", text):
            raise SizeError(f"{text!r} is a truncated GPU name; `nvidia-smi -L` prints the full name")
        matches = difflib.get_close_matches(_normalize_gpu_name(text), _load_gpu_sizes(), n=1, cutoff=0.88)
        suggestion = f" (the nearest is {_load_gpu_sizes()[matches[0]].gpu_name})" if matches else ""
        raise SizeError(f"{text!r} is neither a size nor a known GPU{suggestion}; {_FORMAT_HINT}")
    return _parse_amount(text, amount["number"], amount["unit"] or "")


def get_known_gpus() -> list[GpuSpec]:
    """Sorted by size, ascending."""
    return sorted({size.to_gpu_spec(0) for size in _load_gpu_sizes().values()})


def find_gpu_name_end(text: str, start: int) -> int:
    """Return the end index of the longest GPU name that begins at `start` and ends with a word, or else `start`."""
    word_ends = (match.end() for match in re.finditer(r"[^\W_](?=\s|$)", text))
    candidates = (end for end in word_ends if start < end <= start + _MAX_TEXT_LENGTH)
    return max((end for end in candidates if _normalize_gpu_name(text[start:end]) in _load_gpu_sizes()), default=start)


def _parse_amount(text: str, digits: str, unit: str) -> Size:
    number = Fraction(digits.replace(",", "."))
    if number == 0:
        raise SizeError(f"{text!r} must be greater than 0; {_FORMAT_HINT}")
    if not unit:
        if number > 1:
            example = f"{digits}B" if number >= MIB else f"{digits}GB or {digits}MB"
            raise SizeError(f"{text!r} needs a unit, as in {example}; only a fraction up to 1 has no unit")
        return Size(number, is_fraction=True)
    if unit == "%":
        if number > 100:
            raise SizeError(f"{text!r} is more than 100% of the GPU")
        return Size(number / 100, is_fraction=True)
    if unit[0] in "bkm" and re.fullmatch(r"[1-9]\d{0,2},\d{3}", digits):
        raise SizeError(
            f"the comma in {text!r} could mark thousands or decimals; write {digits.replace(',', '')}{unit.upper()}"
        )
    return Size(number * 1024 ** "bkmgt".index(unit[0]))


def _normalize_gpu_name(name: str) -> str:
    key = name.lower()
    for pattern, replacement in _NAME_REWRITES:
        key = re.sub(pattern, replacement, key)
    return key


@cache
def _load_gpu_sizes() -> dict[str, Size]:
    """Map normalized GPU names to sizes. A name without a size refers to its first, and smallest, variant."""
    sizes_by_name: dict[str, Size] = {}
    for row in csv.DictReader(files("gpumem_magic").joinpath("gpus.csv").read_text("utf-8").splitlines()):
        name, nominal_size, capability_major = row["name"], f"{row['box_gib']}GB", int(row["capability_major"])
        size = Size(Fraction(int(row["usable_mib"]) * MIB), False, f"{name} {nominal_size}", capability_major)
        spellings = [name, size.gpu_name, name.replace("Laptop", f"{nominal_size} Laptop")]
        if capability_major < _FIRST_CAPABILITY_WITH_LAPTOP_SIZES:
            spellings += [f"{name} Laptop", f"{size.gpu_name} Laptop"]
        for spelling in spellings:
            sizes_by_name.setdefault(_normalize_gpu_name(spelling), size)
    return sizes_by_name
