"""Text for lists, retained memory and processes."""

from gpumem_magic.sizes import format_bytes
from gpumem_magic.trace.model import Category, Process, RetainedMemory

MIN_ACCUMULATED_MODELS = 3  # this many models in one variable are reported
CATEGORY_LABELS = {category: category.name.lower() for category in Category} | {Category.OPTIMIZER: "optimizer state"}


def join_with_and(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def format_named_sizes(named_sizes: list[tuple[str, int]]) -> str:
    return join_with_and([f"{name} ({format_bytes(size_bytes)})" for name, size_bytes in named_sizes])


def format_retained_memory(retained: RetainedMemory) -> str:
    referrer, *other_referrers = retained.referrers
    details = []
    if retained.model_count > 1:
        details.append(f"{retained.model_count:,} models")
    if retained.storage_count > 1:
        details.append(f"{retained.storage_count:,} tensors")
    if retained.largest_storage_path != referrer and not retained.model_count:
        details.append(f"the largest at {retained.largest_storage_path}")
    if retained.graph_bytes:
        details.append(f"{format_bytes(retained.graph_bytes)} in its autograd graph")
    if retained.is_orphaned:
        details.append("for weights that belong to no model")
    if other_referrers:
        details.append(f"also held by {join_with_and(other_referrers)}")
    return f"{referrer}: {', '.join(details)}" if details else referrer


def format_process(process: Process) -> str:
    name = f" ({process.name})" if process.name else ""
    return f"{'display process' if process.is_graphics else 'process'} {process.pid}{name}"
