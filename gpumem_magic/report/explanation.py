"""The diagnosis of an out-of-memory message, as JSON and as text."""

from gpumem_magic.analysis.message_diagnosis import Diagnosis
from gpumem_magic.analysis.oom_causes import Cause, MemoryStats
from gpumem_magic.analysis.recommendations import CAUSE_DESCRIPTIONS, capitalize_first
from gpumem_magic.report.text_layout import PrintedDict, format_size_table, wrap_paragraph
from gpumem_magic.trace.oom_message import MessageKind, OomMessage


class Explanation(PrintedDict):
    def __init__(self, message: OomMessage, diagnosis: Diagnosis) -> None:
        cause, *other_causes = dict.fromkeys(diagnosis.causes)
        evidence, fix, _ = diagnosis.advice
        is_undetermined = cause is Cause.UNDETERMINED
        self.title = capitalize_first(CAUSE_DESCRIPTIONS[cause])
        self._table_title = f"{'Pool' if message.kind is MessageKind.POOL else 'GPU'} memory at the OOM"
        self._paragraphs = [f"{self.title} ({cause.value}). {evidence}", *diagnosis.notes]
        if other_causes:
            descriptions = "; ".join(f"{CAUSE_DESCRIPTIONS[other]} ({other.value})" for other in other_causes)
            self._paragraphs.append(f"{'Possible' if is_undetermined else 'Other possible'} causes: {descriptions}.")
        self._paragraphs.append(f"{'To find the cause' if is_undetermined else 'Next step'}: {fix}")
        super().__init__(
            cause=cause.value,
            message=" ".join(self._paragraphs),
            fields=message.fields,
            also_fits=[other.value for other in other_causes],
            next_step=fix,
            breakdown=_compute_breakdown(diagnosis.stats),
        )

    def __repr__(self) -> str:
        paragraphs = list(map(wrap_paragraph, self._paragraphs))
        if breakdown := self.get("breakdown"):
            rows = ((label.replace("context", "CUDA context"), size_bytes) for label, size_bytes in breakdown.items())
            paragraphs.insert(1, format_size_table(self._table_title, rows))
        return "\n\n".join(paragraphs)


def _compute_breakdown(stats: MemoryStats) -> dict[str, int]:
    """Return nonzero sizes that sum to `stats.total_bytes`. The keys are part of the JSON format."""
    if stats.total_bytes is None or stats.allocated_bytes is None:
        return {}
    sizes = {"allocated": stats.allocated_bytes, "reserved but unused": stats.cached_bytes}
    if stats.non_allocator_bytes is not None and stats.other_processes_bytes is not None:
        process_bytes = min(stats.other_processes_bytes, stats.non_allocator_bytes)
        sizes |= {"context and libraries": stats.non_allocator_bytes - process_bytes, "other processes": process_bytes}
    else:
        label = "everything else" if stats.cached_bytes is None else "context and other processes"
        sizes[label] = stats.non_allocator_bytes
    sizes["free"] = stats.free_bytes
    sizes["not stated"] = max(0, stats.total_bytes - sum(filter(None, sizes.values())))
    return {label: size_bytes for label, size_bytes in sizes.items() if size_bytes}
