"""Detects code that runs on fake tensors, which allocate no memory."""

from collections.abc import Iterable

from torch import Tensor

from gpumem_magic.backends.pytorch.private import is_fake_mode_active, is_fake_tensor

FAKE_TENSORS_WARNING = (
    "The code ran on fake tensors (FakeTensorMode), which allocate no memory and are not recorded. "
    "Run it on real tensors to measure it."
)


class FakeTensorDetector:
    def __init__(self) -> None:
        self.has_real_call = False
        self.has_fake_tensors = False
        self._ignored_ids: set[int] = set()

    def check_call(self, inputs: Iterable[Tensor]) -> None:
        """`inputs` are the tensor arguments of an outermost module call."""
        if is_fake_mode_active() or any(map(is_fake_tensor, inputs)):
            self.has_fake_tensors = True
        else:
            self.has_real_call = True

    def ignore_variables(self, tensors: Iterable[Tensor]) -> None:
        """`tensors` existed before the recording."""
        self._ignored_ids = set(map(id, filter(is_fake_tensor, tensors)))

    def check_variables(self, tensors: Iterable[Tensor]) -> None:
        """Detect fake tensors in code that calls no module."""
        if not self.has_real_call:
            fake_ids = set(map(id, filter(is_fake_tensor, tensors)))
            self.has_fake_tensors |= is_fake_mode_active() or bool(fake_ids - self._ignored_ids)
