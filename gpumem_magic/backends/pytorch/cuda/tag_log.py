"""Tags for a user-owned memory history, whose metadata must not be changed.

Each tag is logged with the allocator's event count, and joined to the entries of the history by that count.
"""

from collections.abc import Sequence
from typing import Any

from gpumem_magic.backends.pytorch import private
from gpumem_magic.importers.torch_snapshot.schema import Entry

_COUNTED_ACTIONS = {"alloc", "free_requested", "oom"}


def count_events(memory_stats: dict[str, Any]) -> int:
    """Return the number of _COUNTED_ACTIONS so far."""
    allocations = memory_stats["allocation"]["all"]
    return int(allocations["allocated"] + allocations["freed"] + memory_stats["num_ooms"])


class TagLog:
    def __init__(self, device_indexes: Sequence[int]) -> None:
        self._tags_by_device: dict[int, list[tuple[int, str]]] = {index: [] for index in device_indexes}

    def append_tag(self, tag: str) -> None:
        for index, tags in self._tags_by_device.items():
            event_count = count_events(private.get_memory_stats(index)) if private.has_cuda_context(index) else 0
            if tags and tags[-1][0] == event_count:
                tags.pop()
            tags.append((event_count, tag))

    def apply_tags(self, device_index: int, entries: list[Entry], final_event_count: int) -> None:
        """Overwrite `user_metadata` in `entries`, a copy of the newest part of the history, and drop the used tags."""
        tags = self._tags_by_device[device_index]
        event_count = final_event_count - sum(entry["action"] in _COUNTED_ACTIONS for entry in entries)
        next_index, tag = 0, ""
        for entry in entries:
            if entry["action"] != "free_completed":  # it has the tag of the preceding free_requested
                while next_index < len(tags) and tags[next_index][0] <= event_count:
                    tag, next_index = tags[next_index][1], next_index + 1
            entry["user_metadata"] = tag
            event_count += entry["action"] in _COUNTED_ACTIONS
        del tags[: max(0, next_index - 1)]
