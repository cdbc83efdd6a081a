"""Decides for which parameters the calling thread may read `.grad`.

PyTorch releases the GIL while it replaces a gradient, and a read on another thread then crashes the process.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from traceback import walk_stack

type GradientFilter = Callable[[int], bool]  # takes a parameter's id, and returns whether `.grad` is safe to read

_TRAINING_CALLS = frozenset({"backward", "zero_grad"})


def is_another_thread_training() -> bool:
    """Whether another thread's stack has code that names one of _TRAINING_CALLS. A thread in `join` is idle."""
    top_frames = sys._current_frames()
    del top_frames[threading.get_ident()]  # a frame that refers to itself would keep its callers' tensors alive
    for top_frame in top_frames.values():
        codes = [frame.f_code for frame, _ in walk_stack(top_frame)]
        is_idle = threading.Thread.join.__code__ in codes
        if not is_idle and any(_TRAINING_CALLS.intersection(code.co_names) for code in codes):
            return True
    return False


@dataclass
class _Usage:
    reference: weakref.ref[object]  # its callback removes this entry
    parameter_ids: set[int]
    threads: list[threading.Thread] = field(default_factory=list)  # the most recent is last
    is_contended: bool = False  # the threads alternate

    def is_owned_by_other_thread(self) -> bool:
        owners = self.threads if self.is_contended else self.threads[-1:]
        return any(thread is not threading.current_thread() and thread.is_alive() for thread in owners)


class GradientOwners:
    """A parameter belongs to the thread that last trained it, or to none while live threads alternate."""

    def __init__(self) -> None:
        self._usages: dict[int, _Usage] = {}  # by the id of a model or optimizer

    def record_use[T](self, owner: T, list_parameters: Callable[[T], Iterable[object]]) -> None:
        """Record that the calling thread trains with `owner`, a model or an optimizer."""
        usages, key, current = self._usages, id(owner), threading.current_thread()
        if key not in usages:
            usages[key] = _Usage(weakref.ref(owner, lambda _: usages.pop(key)), set(map(id, list_parameters(owner))))
        usage = usages[key]
        if usage.threads[-1:] != [current]:
            usage.is_contended |= current in usage.threads
            other_threads = (thread for thread in usage.threads if thread is not current and thread.is_alive())
            usage.threads = [*other_threads, current]

    def get_unsafe_ids(self) -> set[int]:
        """Return the ids of the parameters that another live thread trains."""
        usages = list(self._usages.values())
        return set().union(*(usage.parameter_ids for usage in usages if usage.is_owned_by_other_thread()))

    def create_filter(self) -> GradientFilter:
        """Also covers threads that began training before the recording. It walks their stacks, so reuse the result."""
        unsafe_ids = self.get_unsafe_ids()
        if not is_another_thread_training():
            return lambda parameter_id: parameter_id not in unsafe_ids
        known_ids = set[int]().union(*(usage.parameter_ids for usage in list(self._usages.values())))
        return (known_ids - unsafe_ids).__contains__
