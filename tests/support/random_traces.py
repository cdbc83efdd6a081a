"""Random but valid traces, made by driving the allocator model into a ledger."""

from hypothesis import strategies

from gpumem_magic.allocators.caching import CachingAllocator
from gpumem_magic.allocators.driver import Driver
from gpumem_magic.builder.attribution import Attribution, WorkspaceHints
from gpumem_magic.builder.spans import Span, SpanTable
from gpumem_magic.builder.steps import build_steps, find_step_spans
from gpumem_magic.builder.trace_builder import TraceBuilder
from gpumem_magic.trace.model import AllocatorInfo, Device, Layer, Phase, SourceLine, Trace

LAYER_NAMES = ["", "net", "net.head", *(f"net.blocks.{n}{part}" for n in range(3) for part in ("", ".fc"))]

# A request's bytes and layer, or which of the live blocks to free.
action_lists = strategies.lists(
    strategies.tuples(
        strategies.integers(1, 1 << 20) | strategies.integers(1 << 20, 1 << 25),
        strategies.integers(0, len(LAYER_NAMES) - 1),
    )
    | strategies.integers(0, 100),
    max_size=120,
)


def build_trace(action_list, layer_names=LAYER_NAMES, line_text="y = net(x)"):
    ledger, live, spans = TraceBuilder(), [], [Span(Phase.OTHER)]
    allocator = CachingAllocator(Driver(builder=ledger))
    ledger.commit_event()
    for number, action in enumerate(action_list):
        if number % 7 == 0:
            ledger.span = len(spans)
            spans.append(Span(Phase(len(spans) % len(Phase)), after_optimizer=len(spans) % len(Phase) == 0))
        if isinstance(action, tuple):
            requested_bytes, ledger.layer = action
            live.append(allocator.allocate(requested_bytes))
            ledger.allocate(*live[-1][:2], requested_bytes, 0, call_site=number % 2)
        elif live:
            block = live.pop(action % len(live))
            allocator.free(block)
            ledger.release(block[0])
        ledger.commit_event(1000 + number)
        ledger.compact()
    spans = SpanTable(spans)
    tables, attribution = ledger.build_tables(), Attribution(spans, [0, 1])
    steps, shapes = build_steps(spans, find_step_spans(spans, is_truncated=False), tables.span_stats, ledger.event)
    allocations, phases = (
        attribution.build_allocations(tables.blocks, WorkspaceHints()),
        attribution.build_phases(tables.span_stats),
    )
    device = Device(
        name="cpu",
        framework="pytorch",
        source="estimated",
        allocator=AllocatorInfo(kind="caching"),
        sampled_events=tables.sampled_events,
        allocations=allocations,
        segments=tables.segments,
        phases=phases,
        steps=steps,
        input_shapes=shapes,
        oom_events=[],
    )
    layers = [Layer(name, "Block") for name in layer_names]
    return Trace([device], layers, [SourceLine("In[1]", 2, line_text)], [[], [0]], cell_lines=[0])
