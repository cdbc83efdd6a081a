"""Differences between frameworks that affect the analysis. Those that affect only text are in `recommendations`."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class FrameworkTraits:
    convolution_class_pattern: re.Pattern[str] = re.compile("(?i)conv")
    has_reduction_buffers: bool = False  # a reduction allocates a staging buffer and semaphores, as in ATen
    referrer_search_frees_garbage: bool = False  # the search runs the finalizers that free unreachable tensors


_TRAITS = {
    "pytorch": FrameworkTraits(
        # GPT-2's Conv1D is a matrix product, and a class such as ConvBlock runs other operators too.
        convolution_class_pattern=re.compile(r"Conv(?:Transpose)?[123]d|Conv[23]D|^Conv$"),
        has_reduction_buffers=True,
    ),
    "tensorflow": FrameworkTraits(referrer_search_frees_garbage=True),
}


def get_traits(framework: str) -> FrameworkTraits:
    return _TRAITS.get(framework, FrameworkTraits())
