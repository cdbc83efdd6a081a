// The data that Python sends to the viewer. Saved outputs contain these keys, so they must not be renamed.
// Columns arrive delta-encoded; decode.js restores them.

type Store = import("./store.js").Store;
type DerivedState = import("./bands.js").DerivedState;
type Tooltip = import("./tooltip.js").Tooltip;

declare module "*.css" {
  const text: string;
  export default text;
}

type Columns<Name extends string> = Record<Name, Float64Array>;

interface LegendEntry {
  label: string;
  colour: string;
}

interface View {
  devices: Device[];
  /** One summary row per device. With many devices, some have a row but no entry in `devices`. */
  rows?: DeviceRow[];
  id: string;
  note_colour: string;
  first_device: number;
  /** Warnings about the recording. */
  remarks: string[];
  findings: Finding[];
  plan?: PlanSection | null;
  categories: LegendEntry[];
  phases: LegendEntry[];
  /** Colors of the largest free block and of the other free blocks. */
  hole_colours: [string, string];
  failure_colour: string;
  layers: string[];
  lines: { file: string; number: number; text: string }[];
  line_labels: string[];
  stacks: number[][];
  cell_lines: number[];
}

interface DeviceRow {
  name: string;
  peak_bytes: number;
  words: string;
  is_failure: boolean;
  parts: (LegendEntry & { size_bytes: number })[];
  whole_bytes: number;
}

interface Finding {
  severity: "error" | "warning" | "info";
  label: string;
  title: string;
  evidence: string;
  fix: string;
  saving: string;
  device: number | null;
  position: number | null;
  tab: string;
  layer: string | null;
}

interface PlanSection {
  /** The best plan is first. */
  plans: Record<"changes" | "description" | "code", string>[];
  /** Why there is no plan. */
  message: string;
  assumptions: string[];
}

/** The simulated rest of a failed step, in columns of equal width. */
interface Continuation extends LegendEntry {
  allocated_bytes: number[];
  phase: number[];
}

interface Device {
  name: string;
  marks: { position: number; label: string }[];
  /** Whether the run fits on common GPU models; null for a replay. */
  cards: { sentence: string; cards: Record<"name" | "outcome" | "mark" | "words", string>[] } | null;
  headline: {
    sentence: string;
    detail: string;
    about: string;
    parts: (LegendEntry & { size_bytes: number })[];
    free_bytes: number | null;
    is_failure: boolean;
  };
  /** The device has counters only, and no real blocks. */
  is_counted?: boolean;
  /** No kernel ran, so `moments.time_ms` is meaningless. */
  is_simulated?: boolean;
  continuation?: Continuation | null;
  top_bytes: number;
  byte_ticks: [number, string][];
  /** The memory limit or the GPU's capacity. */
  ceiling: { size_bytes: number; label: string } | null;
  /** Positions are along the horizontal axis, from 0 to `end`. */
  end: number;
  peak_position: number;
  /** No sampled event or step contains the run's peak, so `peak_position` is that of the highest sampled event. */
  is_peak_missing?: boolean;
  focus_position: number;
  first_range: [number, number];
  /** OOM events. */
  failures: { position: number; requested_bytes: number; fatal: boolean }[];
  /** The layer tree with repeated blocks folded, then unfolded. */
  trees: Tree[];
  line_colours: string[];
  /** null means unknown. */
  input_shapes: (string | null)[];
  /** Every step; row 0 is step 1. `start` and `end` are positions. */
  steps: Counters & Columns<"start" | "end" | "start_event" | "end_event" | "peak_event" | "input_shapes">;
  phases: Columns<"start" | "phase">;
  /**
   * Each row lasts until the next. It is a sampled event, or a counters-only interval that intervals.js
   * has inserted. `top_bytes` is the highest allocated size that is known for the row.
   */
  moments: Counters &
    Columns<"event" | "position" | "time_ms" | "allocated_bytes" | "top_bytes" | "free_bytes" | "largest_hole_bytes">;
  /** `born` (allocated), `freed` and `released` (reusable on all streams) are row indices of `moments`. */
  allocations: Columns<"born" | "freed" | "released" | "address" | "size_bytes" | "layer" | "category" | "stack">;
  segments: Columns<"born" | "freed" | "address" | "size_bytes" | "stream">;
}

/** Per-step memory counters. Any of them may be UNKNOWN. */
type Counters = Columns<"peak_bytes" | "min_end_bytes" | "max_end_bytes" | "min_reserved_bytes" | "max_reserved_bytes">;

/** The parts of a device that only intervals.js reads. */
interface EncodedDevice {
  moments: Columns<"reserved_bytes">;
  steps: unknown;
  /** Delta-encoded step counters. Outputs of earlier releases have LegacySteps in `steps` instead. */
  step_counters?: Record<
    | "skipped_event_count"
    | "event_count"
    | "events_after_peak"
    | "peak_above_end_bytes"
    | "end_change_bytes"
    | "end_range_change_bytes"
    | "reserved_change_bytes"
    | "reserved_range_change_bytes"
    | "input_shapes",
    number[]
  >;
  /** Exact peaks for the intervals that downsampling has cut out of a step. */
  partial_intervals?: Columns<"event" | "peak_bytes" | "reserved_bytes">;
}

type LegacySteps = Columns<
  | "number"
  | "start"
  | "end"
  | "peak"
  | "peak_allocated_bytes"
  | "peak_reserved_bytes"
  | "end_allocated_bytes"
  | "input_shapes"
>;

/** One value for each node. Parents come before their children. */
interface Tree {
  name: string[];
  kind: string[];
  parent: number[];
  repeats: number[];
  allocates: boolean[];
  focus_bytes: number[];
  is_open: boolean[];
  colour: string[];
  node_of_layer: number[];
}

interface Band extends LegendEntry {
  /** The value of `Store.selection` when this band is selected. */
  key: string;
  /** The node index in the layer tree, when grouping by layer. */
  node?: number;
}

interface Bands {
  list: Band[];
  bandByAllocation: Int32Array;
}

/** A canvas ready to draw on, in CSS pixels. */
interface Surface {
  context: CanvasRenderingContext2D;
  width: number;
  height: number;
  textColor: string;
}

/** The part of anywidget's model that the viewer uses. */
interface WidgetModel {
  get(name: "cursor"): number;
  get(name: string): string;
  set(name: string, value: string | number): void;
  widget_manager?: { kernel?: { status: string } | null };
  save_changes(): void;
  on(event: string, listener: () => void): void;
  off(event: string, listener: () => void): void;
}

/** As in trace/model.py. A draft that was never saved has revision 0. */
interface Note {
  id: string;
  revision: number;
  text: string;
  place: string;
  device: string;
  event: number | null;
  layer: string;
  order: number;
}

/** Where a viewer saves its notes. */
interface NoteStorage {
  canSave(): boolean;
  warning: string;
  save(notes: Note[]): void;
}

// The parts of JupyterLab that its renderer uses.

interface OutputModel {
  data: Record<string, unknown> & { "application/vnd.gpumem+json": { id: string } };
  setData(options: { data: object }): void;
}

interface RendererOptions {
  resolver: object | null;
  sanitizer: { sanitize(html: string): string };
}
