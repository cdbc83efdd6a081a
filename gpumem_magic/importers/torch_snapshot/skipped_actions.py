"""Restores the entries that `_record_memory_history(skip_actions=...)` omitted, where other entries imply them."""

from bisect import bisect_right
from collections.abc import Container

from gpumem_magic.importers.torch_snapshot.schema import FREE_ACTIONS, Entry


def restore_frees(entries: list[Entry]) -> list[Entry]:
    """If only one of FREE_ACTIONS occurs, assume that each free completes immediately."""
    present = {entry["action"] for entry in entries}.intersection(FREE_ACTIONS)
    if len(present) != 1:
        return entries
    restored: list[Entry] = []
    for entry in entries:
        restored += [entry | {"action": action} for action in FREE_ACTIONS] if entry["action"] in present else [entry]
    return restored


def restore_segments(entries: list[Entry], final_segments: list[Entry], known_addresses: Container[int]) -> list[Entry]:
    """If no entry adds a segment, add each new one of `final_segments` before the first allocation in it."""
    missing = {segment["address"]: segment for segment in final_segments if segment["address"] not in known_addresses}
    if not missing or any(entry["action"] in ("segment_alloc", "segment_map") for entry in entries):
        return entries
    starts, restored = sorted(missing), []
    for entry in entries:
        if entry["action"] == "alloc":
            start = starts[bisect_right(starts, entry["addr"]) - 1]
            if start in missing and start <= entry["addr"] < start + missing[start]["total_size"]:
                segment = missing.pop(start)
                action = "segment_map" if segment.get("is_expandable") else "segment_alloc"
                restored.append(entry | {"action": action, "addr": start, "size": segment["total_size"]})
        restored.append(entry)
    return restored
