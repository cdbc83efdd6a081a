"""PyTorch's memory history and its metadata, which the user's code may be using too."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Literal, NamedTuple

import torch

from gpumem_magic.backends.pytorch import private
from gpumem_magic.backends.pytorch.cuda.tag_log import TagLog, count_events
from gpumem_magic.backends.pytorch.tracking.annotation_log import parse_span_index
from gpumem_magic.capture.patches import patch_attribute
from gpumem_magic.importers.torch_snapshot.schema import Entry
from gpumem_magic.importers.torch_snapshot.skipped_actions import restore_frees

MAX_BUFFER_CAPACITY = 1_000_000  # entries; bounds the host memory of a loop that has no pass boundary


class _Cursor(NamedTuple):
    """The position at which the next read begins. The lists are indexed by device."""

    metadata: str
    entry_counts: list[int]
    allocation_counts: list[int]
    event_counts: list[int]


class _UserMetadata(threading.local):
    value = ""


class MemoryHistory:
    """A CUDA history that the user enabled is read, but never reconfigured, cleared, tagged or disabled.

    A user's history of pinned host memory alone shares its setter with the CUDA history. It is reconfigured to
    include CUDA, is then treated as user-owned, and is set back to host memory alone at the end.
    """

    def __init__(self, read_events: Callable[[], None], refresh_tag: Callable[[], None], exit_stack: ExitStack) -> None:
        """`read_events` is called before the user's code reconfigures the history, and `refresh_tag` afterwards."""
        self.is_user_owned = private.is_history_enabled()
        self.buffer_capacity = MAX_BUFFER_CAPACITY  # a change takes effect at the next `read_new_entries`
        self._set_metadata: Callable[[str], None] = private.SET_MEMORY_METADATA.get_value()
        self._get_metadata: Callable[[], str] = private.GET_MEMORY_METADATA.get_value()
        self._user_metadata = _UserMetadata()
        self._user_metadata.value = self._get_metadata()
        self._device_indexes = range(torch.cuda.device_count())
        self._tag_log = TagLog(self._device_indexes)
        self._active_capacity = MAX_BUFFER_CAPACITY
        self._read_events, self._refresh_tag = read_events, refresh_tag
        self._cursor: _Cursor | None = None
        self._snapshot_count = 0
        self._captures_stacks = True
        self._is_internal_call = False
        self._shares_host_history = False
        self._process_id = os.getpid()
        exit_stack.callback(self._stop_recording)
        exit_stack.callback(patch_attribute(*private.SET_MEMORY_METADATA, self._set_user_metadata))
        exit_stack.callback(patch_attribute(*private.GET_MEMORY_METADATA, self._get_user_metadata))
        for target in private.HISTORY_SETTERS:
            exit_stack.callback(patch_attribute(*target, self._wrap_setter(target.get_value())))
        if not self.is_user_owned:
            self._start_recording(has_host_history=_has_host_history())

    def set_tag(self, tag: str) -> None:
        if self.is_user_owned:
            self._tag_log.append_tag(tag)
            self.restore_metadata()
        else:
            self._set_metadata(tag)

    def restore_metadata(self) -> None:
        """If the calling thread's metadata is a tag, replace it with the user's metadata."""
        if parse_span_index(self._get_metadata()) is not None:
            self._set_metadata(self._user_metadata.value)

    def read_new_entries(self) -> tuple[dict[str, Any], list[tuple[list[Entry], bool]]]:
        """Return a snapshot, and for each device the entries since the last read and whether they are complete.

        The next read begins at the snapshot's "next_segments", which differ if another thread allocated meanwhile.
        """
        start, (snapshot, end) = self._cursor, self._take_snapshot()
        histories = []
        for index, all_entries in zip(self._device_indexes, snapshot["device_traces"], strict=False):
            entries, is_complete = _find_new_entries(all_entries, index, start, end) if start else ([], True)
            if self.is_user_owned:
                has_allocated = start and end.allocation_counts[index] > start.allocation_counts[index]
                is_complete &= not has_allocated or any(entry["action"] == "alloc" for entry in entries)
                entries = restore_frees(entries)
                self._tag_log.apply_tags(index, entries, end.event_counts[index])
            histories.append((entries, is_complete))
        if not self.is_user_owned:
            self._restart_history()
        snapshot["next_segments"] = (snapshot if self.is_user_owned else self._take_snapshot()[0])["segments"]
        return snapshot, histories

    def is_in_fork(self) -> bool:
        """A forked child process must not call CUDA."""
        return os.getpid() != self._process_id

    def set_stack_capture(self, is_enabled: bool) -> None:
        if not self.is_user_owned and is_enabled != self._captures_stacks:
            self._captures_stacks = is_enabled
            self._configure_history("all", context="alloc" if is_enabled else None)

    def _get_user_metadata(self) -> str:
        metadata = self._get_metadata()
        return metadata if parse_span_index(metadata) is None else self._user_metadata.value

    def _set_user_metadata(self, metadata: str) -> None:
        """Unless the history is user-owned, the user reads none of its entries, so the current tag stays set."""
        tag = self._get_metadata()
        self._set_metadata(metadata)
        self._user_metadata.value = metadata
        if not self.is_user_owned and parse_span_index(tag) is not None:
            self._set_metadata(tag)

    def _take_snapshot(self) -> tuple[dict[str, Any], _Cursor]:
        """A snapshot appends an entry with the current metadata, which marks where the next read begins."""
        self._snapshot_count += 1
        metadata, marker = self._get_metadata(), f"gpumem {id(self):x} {self._snapshot_count}"
        self._set_metadata(marker)
        try:
            snapshot = private.take_snapshot()
        finally:
            self._set_metadata(metadata)
        device_stats = list(map(private.get_memory_stats, self._device_indexes))
        self._cursor = _Cursor(
            marker,
            list(map(len, snapshot["device_traces"])),
            [stats["allocation"]["all"]["allocated"] for stats in device_stats],
            list(map(count_events, device_stats)),
        )
        return snapshot, self._cursor

    def _start_recording(self, *, has_host_history: bool) -> None:
        self.is_user_owned = self._shares_host_history = has_host_history  # clearing would also clear the host history
        if has_host_history:
            self._active_capacity = MAX_BUFFER_CAPACITY
            self._configure_history("all", context="all", record_pinned_host_memory=True)
        else:
            self._restart_history()

    def _restart_history(self) -> None:
        self._captures_stacks = True
        self._active_capacity = self.buffer_capacity
        self._configure_history("all", context="alloc", clear_history=True)

    def _stop_recording(self) -> None:
        if not self.is_in_fork():
            self._disable_own_history()
            self.restore_metadata()

    def _disable_own_history(self) -> None:
        if self._shares_host_history:
            self._configure_history("all", context="all", record_pinned_host_memory=True, record_cuda=False)
        elif not self.is_user_owned:
            self._configure_history(None)
        self._shares_host_history = False

    def _configure_history(self, enabled: Literal["all"] | None, **options: Any) -> None:
        self._is_internal_call = True
        try:
            # C++ stacks are slow to symbolize, and are reported to hang.
            private.record_memory_history(enabled, stacks="python", max_entries=self._active_capacity, **options)
        finally:
            self._is_internal_call = False

    def _wrap_setter(self, set_history: Callable[..., None]) -> Callable[..., None]:
        def transfer_ownership(enabled: Any, *args: Any, **kwargs: Any) -> None:
            if self._is_internal_call:
                return set_history(enabled, *args, **kwargs)
            self._read_events()
            self._disable_own_history()  # so that the user's history starts empty, as it does without a recording
            is_enabled = False
            try:
                set_history(enabled, *args, **kwargs)
                is_enabled = bool(enabled)
            finally:
                self.is_user_owned = private.is_history_enabled()
                if not self.is_user_owned:
                    self._start_recording(has_host_history=is_enabled)
                self._take_snapshot()
                self._refresh_tag()
            return None

        return transfer_ownership


def _has_host_history() -> bool:
    """No API reports this, but a snapshot lists pinned host memory only while its history is enabled."""
    if not torch.cuda.host_memory_stats_as_nested_dict().get("num_host_alloc"):
        return False
    snapshot = private.take_snapshot()
    return bool(snapshot.get("host_segments") or snapshot.get("host_traces"))


def _find_new_entries(
    entries: list[Entry], device_index: int, start: _Cursor, end: _Cursor
) -> tuple[list[Entry], bool]:
    """Return the entries from `start` to `end`, and whether they are complete."""
    for index in reversed(range(len(entries))):
        if entries[index]["action"] == "snapshot" and entries[index].get("user_metadata", "") == start.metadata:
            return entries[index:], True
    # skip_actions may have excluded the marker entry.
    appended_entries = entries[start.entry_counts[device_index] :]
    allocation_count = end.allocation_counts[device_index] - start.allocation_counts[device_index]
    if sum(entry["action"] == "alloc" for entry in appended_entries) == allocation_count:
        return appended_entries, True
    return entries, False
