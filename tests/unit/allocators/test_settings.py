"""Allocator settings in the forms that users paste."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpumem_magic import GpumemError
from gpumem_magic.allocators.settings import AllocatorSettings, parse_memory_growth, parse_settings
from gpumem_magic.sizes import MIB


@pytest.mark.parametrize(
    "text",
    [
        "expandable_segments:True,max_split_size_mb:128",
        " Expandable_Segments: true, max_split_size_mb: 128,\n",
        "export PYTORCH_CUDA_ALLOC_CONF='expandable_segments:True,max_split_size_mb:128'",
        'os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True,max_split_size_mb:128"',
        "%env PYTORCH_CUDA_ALLOC_CONF expandable_segments:True,max_split_size_mb:128,pinned_num_register_threads:8",
        "\ufeff“expandable_segments=True,\u00a0max_split_size_mb=128”",
        "expandable_segments:True max_split_size_mb:128",
    ],
)
def test_pasted_settings_are_normalized(text):
    assert parse_settings(text) == AllocatorSettings(expandable_segments=True, max_split_bytes=128 * MIB)


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("backend:cudaMallocAsync", "cannot be replayed"),
        ("max_split_size_mb:16", "at least 20"),
        ("roundup_power2_divisions:3", "power of two"),
        ("expandable_segments", "True or False"),
        ("garbage_collection_threshold:80", "a fraction"),
    ],
)
def test_unsupported_setting_is_rejected_with_a_reason(text, expected_error):
    with pytest.raises(GpumemError, match=expected_error):
        parse_settings(text)


@given(st.text() | st.from_regex(r"(roundup_power2_divisions|max_split_size_mb|memory growth):[\[\]>:,\d.]{0,14}"))
def test_any_text_parses_or_raises_a_one_line_error(text):
    for parse in (parse_settings, parse_memory_growth):
        try:
            result = parse(text)
        except GpumemError as error:
            result = error
        assert "\n" not in str(result)
