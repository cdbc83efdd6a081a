"""Parses allocator settings from text that users type or paste."""

import difflib
import re
import unicodedata
from dataclasses import dataclass, replace

from gpumem_magic.allocators.base import round_up
from gpumem_magic.errors import GpumemError
from gpumem_magic.sizes import GIB, MIB, QUOTES

MIN_BLOCK_BYTES = 512
SMALL_REQUEST_BYTES = MIB  # the largest request that the small pool serves
GROWTH_ON, GROWTH_OFF = "memory growth on", "memory growth off"

_MAX_TEXT_LENGTH = 2_000
_FULL_RESERVE_FRACTION = 1.125
_RESERVE = re.compile(r"(\d{1,9}\.?\d{0,9}|\.\d{1,9})(g?)")
_INTERVAL_COUNT = 16  # of roundup_power2_divisions: under 2 MiB, under 4 MiB, and so on
_VARIABLE_NAME = re.compile(r"^\W*(?:export|set|env|os\.environ)?\W*pytorch_\w*alloc_conf\W*")
_QUOTES_AND_SPACES = re.compile(rf"[{QUOTES}\s]")
_PAIR = re.compile(r"([^:=,]*)(?:[:=](\[[^\]]*\]|[^,]*))?(?:,|$)")
# Only C++ code can give a stream a reserve class.
_IGNORED_KEY = re.compile(
    r"pinned_\w+|release_lock_on_\w+|graph_capture_\w+|throw_on_cudamalloc_oom|expandable_segments_reserve_by_class|"
)
_MIB_FIELDS = {
    "max_split_size_mb": "max_split_bytes",
    "max_non_split_rounding_mb": "max_non_split_rounding_bytes",
    "large_segment_size_mb": "large_segment_bytes",
}
_FRACTION_FIELDS = {
    "garbage_collection_threshold": "garbage_collection_threshold",
    "per_process_memory_fraction": "memory_fraction",
}
_KEYS = [
    *_MIB_FIELDS,
    *_FRACTION_FIELDS,
    "expandable_segments",
    "expandable_segments_reserve",
    "roundup_power2_divisions",
    "backend",
]


@dataclass(frozen=True)
class AllocatorSettings:
    """The settings of PyTorch's caching allocator."""

    expandable_segments: bool = False
    max_split_bytes: int = 1 << 62
    max_non_split_rounding_bytes: int | None = None  # by default, large_segment_bytes
    large_segment_bytes: int = 20 * MIB
    power2_divisions: tuple[int, ...] = ()
    garbage_collection_threshold: float = 0  # a fraction of the cap
    memory_fraction: float = 1  # of the GPU; a value below 1 sets the cap
    # The address range of one expandable segment, as a size or else as a fraction of the GPU.
    reserve_bytes: int | None = None
    reserve_fraction: float = _FULL_RESERVE_FRACTION

    def get_reserve_bytes(self, gpu_bytes: int) -> int:
        full_bytes = gpu_bytes + gpu_bytes // 8
        return min(full_bytes, self.reserve_bytes or int(self.reserve_fraction * gpu_bytes))

    def round_size(self, requested_bytes: int) -> int:
        unit = MIN_BLOCK_BYTES
        if self.power2_divisions:
            power = requested_bytes.bit_length() - 1
            divisions = self.power2_divisions[min(max(power - 20, 0), len(self.power2_divisions) - 1)]
            if divisions > 1 and requested_bytes > MIN_BLOCK_BYTES * divisions:
                unit = 1 << (power - divisions.bit_length() + 1)
        return max(MIN_BLOCK_BYTES, round_up(requested_bytes, unit))

    def get_min_split_bytes(self, rounded_bytes: int) -> int:
        """Return the smallest remainder that is split off a free block. A smaller one stays in the allocation."""
        if rounded_bytes <= SMALL_REQUEST_BYTES or self.expandable_segments:
            return MIN_BLOCK_BYTES
        return SMALL_REQUEST_BYTES + 1 if rounded_bytes < self.max_split_bytes else 1 << 62


def parse_settings(text: str) -> AllocatorSettings:
    """Parse the value of PYTORCH_CUDA_ALLOC_CONF, with or without the variable's name."""
    settings = AllocatorSettings()
    pairs = _VARIABLE_NAME.sub("", _normalize_text(text))
    pairs = _QUOTES_AND_SPACES.sub("", re.sub(r"(?<=[\w\]])[ ;]+(?=[a-z_2]+ ?[:=])", ",", pairs))
    for key, value in _PAIR.findall("" if pairs in ("default", "none") else pairs):
        if not _IGNORED_KEY.fullmatch(key):
            settings = _apply_setting(settings, key, value)
    if settings.max_split_bytes < settings.large_segment_bytes:
        raise GpumemError(f"max_split_size_mb must be at least {settings.large_segment_bytes // MIB}")
    return settings


def parse_memory_growth(text: str) -> bool:
    """Parse TensorFlow's only setting, such as "memory growth on" or TF_FORCE_GPU_ALLOW_GROWTH=true."""
    normalized = _normalize_text(text).strip(QUOTES)
    if "async" in normalized:
        raise GpumemError("cuda_malloc_async leaves the memory layout to the driver, which cannot be replayed")
    if match := re.fullmatch(r"[\w %$:.\[\"']*growth\W*(?:(true|on|1)|(false|off|0))?\W*|default|none|", normalized):
        return "growth" in normalized and not match[2]
    raise GpumemError(f"{text[:60]!r} is not a TensorFlow allocator setting; pass {GROWTH_ON!r} or {GROWTH_OFF!r}")


def _normalize_text(text: str) -> str:
    if len(text) > _MAX_TEXT_LENGTH:
        raise GpumemError(f"allocator settings have at most {_MAX_TEXT_LENGTH:,} characters")
    return " ".join(re.sub("[\ufeff\u200b]", "", unicodedata.normalize("NFKC", text)).lower().split())


def _apply_setting(settings: AllocatorSettings, key: str, value: str) -> AllocatorSettings:
    if key not in _KEYS:
        suggestion = "".join(f"; the nearest is {match}" for match in difflib.get_close_matches(key, _KEYS, n=1))
        raise GpumemError(f"{key[:60]!r} is not a PyTorch allocator setting that can be replayed{suggestion}")
    if key == "backend":
        if value != "native":
            raise GpumemError("cudaMallocAsync leaves the memory layout to the driver, which cannot be replayed")
        return settings
    if key == "expandable_segments" and value in ("true", "false"):
        return replace(settings, expandable_segments=value == "true")
    if key == "roundup_power2_divisions" and (divisions := _parse_divisions(value)):
        return replace(settings, power2_divisions=divisions)
    if key == "expandable_segments_reserve" and (reserve := _RESERVE.fullmatch(value)) and float(reserve[1]):
        if reserve[2]:
            return replace(settings, reserve_bytes=int(float(reserve[1]) * GIB))
        return replace(settings, reserve_fraction=float(reserve[1]))
    if key in _MIB_FIELDS and (mib := re.fullmatch(r"([1-9]\d{1,9})(?:mi?b?)?", value)) and int(mib[1]) > 10:
        return replace(settings, **{_MIB_FIELDS[key]: int(mib[1]) * MIB})  # type: ignore[arg-type]
    if key in _FRACTION_FIELDS and re.fullmatch(r"0?\.\d*[1-9]\d*|1\.?0*", value):
        return replace(settings, **{_FRACTION_FIELDS[key]: float(value)})  # type: ignore[arg-type]
    expected_by_key = {
        "expandable_segments": "True or False",
        "expandable_segments_reserve": "GiB or a fraction of the GPU, such as 40G or 0.5",
        "roundup_power2_divisions": "a power of two, or [256:1,>:4]",
    }
    expected = "a whole number of MiB, such as 128" if key in _MIB_FIELDS else "a fraction, such as 0.8"
    raise GpumemError(f"{key} must be {expected_by_key.get(key, expected)}, not {value[:40]!r}")


def _parse_divisions(value: str) -> tuple[int, ...]:
    """Return () for an invalid `value`. In a list, the first entry also covers all smaller sizes,
    and `>` all larger ones from 2 MiB on.
    """
    if not re.fullmatch(r"\d{1,6}|\[(?:(?:[1-9]\d{0,8}|>):\d{1,6},?)+\]", value):
        return ()
    if any(int(digits).bit_count() > 1 for digits in re.findall(r"\d+", value)):
        return ()
    if value.isdecimal():
        return (int(value),)
    table, next_index = [0] * _INTERVAL_COUNT, 0
    for mib, count in re.findall(r"(\d+|>):(\d+)", value):
        last = _INTERVAL_COUNT - 1 if mib == ">" else min(int(mib).bit_length() - 1, _INTERVAL_COUNT - 1)
        first = max(1, next_index) if mib == ">" else last if next_index else 0
        table[first : last + 1] = [int(count)] * (last + 1 - first)
        next_index = last + 1
    return tuple(table)
