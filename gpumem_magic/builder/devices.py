"""Combines each device's events with the spans of the run."""

from collections.abc import Callable
from dataclasses import dataclass, field

from gpumem_magic.builder.attribution import Attribution, WorkspaceHints
from gpumem_magic.builder.layer_inference import infer_backward_layers
from gpumem_magic.builder.sources import SourceTable
from gpumem_magic.builder.spans import Span, SpanTable
from gpumem_magic.builder.steps import build_autograd_graphs, build_marks, build_steps, find_step_spans
from gpumem_magic.builder.trace_builder import LabelledBlocks, TraceBuilder
from gpumem_magic.trace.model import CountersOnlyRanges, Device, DeviceInfo, OomEvent


@dataclass
class DeviceEvents:
    name: str
    builder: TraceBuilder
    info: DeviceInfo
    workspaces: WorkspaceHints = field(default_factory=WorkspaceHints)
    resolve_ownership: Callable[[LabelledBlocks], LabelledBlocks] = lambda blocks: blocks


def build_devices(
    device_events: list[DeviceEvents],
    spans: SpanTable | list[Span],
    sources: SourceTable,
    *,
    is_truncated: bool,
    has_fatal_oom: bool,
) -> list[Device]:
    """`is_truncated` means that an exception ended the run, and `has_fatal_oom` that the last OOM event caused it."""
    span_table = spans.copy() if isinstance(spans, SpanTable) else SpanTable(spans)
    attribution = Attribution(span_table, sources.stack_by_call_site)
    step_spans = find_step_spans(span_table, is_truncated=is_truncated)
    last_ooms = [events.builder.oom_events[-1] for events in device_events if events.builder.oom_events]
    fatal_oom = max(last_ooms, key=lambda oom: oom.span, default=None) if has_fatal_oom else None
    devices = []
    for events in device_events:
        builder = events.builder
        tables = builder.build_tables()
        blocks, inferred_ooms = infer_backward_layers(
            events.resolve_ownership(tables.blocks), builder.oom_events, span_table, tables.span_stats
        )
        steps, input_shapes = build_steps(span_table, step_spans, tables.span_stats, builder.event)
        oom_events = [
            OomEvent(
                oom.event,
                oom.requested_bytes,
                oom.free_bytes,
                inferred.layer,
                int(attribution.resolve_stack(oom.call_site, oom.span)),
                is_fatal=oom is fatal_oom,
                **oom.details,
            )
            for oom, inferred in zip(builder.oom_events, inferred_ooms, strict=True)
        ]
        devices.append(
            Device(
                name=events.name,
                sampled_events=tables.sampled_events,
                allocations=attribution.build_allocations(blocks, events.workspaces),
                segments=tables.segments,
                phases=attribution.build_phases(tables.span_stats),
                steps=steps,
                input_shapes=input_shapes,
                oom_events=oom_events,
                autograd_graphs=build_autograd_graphs(span_table, tables.span_stats, builder.event),
                counters_only_ranges=CountersOnlyRanges.from_rows(builder.counters_only_ranges),
                marks=build_marks(span_table, tables.span_stats, builder.event),
                **vars(events.info),
            )
        )
    return devices
