// A small view in the encoding that Python sends.
import { deflateSync } from "node:zlib";
import { decodeView } from "../../../gpumem_magic/viewer/decode.js";

function encodeDeltas(columns) {
  const encodeColumn = (values) => values.map((value, row) => value - (values[row - 1] ?? 0));
  return Object.fromEntries(Object.entries(columns).map(([name, values]) => [name, encodeColumn(values)]));
}

/** Three steps of ten events each, starting at event 1. Step 2 has counters only. A position is 10 × the event. */
export function createEncodedDevice() {
  const events = [0, 1, 5, 10, 21, 25, 30];
  const tree = {
    name: ["(no layer)", "model", "model.a", "model.b"],
    parent: [-1, -1, 1, 1],
    repeats: [1, 1, 1, 1],
    colour: ["gray", "red", "green", "blue"],
    is_open: [false, false, false, false],
    node_of_layer: [0, 2, 3],
  };
  return {
    end: 310,
    focus_position: 50,
    first_range: [0, 310],
    trees: [tree, tree],
    line_colours: ["red", "gray"],
    phases: encodeDeltas({ start: [0, 10], phase: [0, 1] }),
    moments: encodeDeltas({
      event: events,
      position: events.map((event) => 10 * event),
      time_ms: events,
      allocated_bytes: [100, 100, 300, 100, 100, 150, 100],
      reserved_bytes: events.map(() => 1000),
      free_bytes: [900, 900, 700, 900, 900, 850, 900],
      largest_hole_bytes: [900, 900, 400, 900, 900, 850, 900],
    }),
    allocations: encodeDeltas({
      born: [0, 2, 5],
      freed: [7, 3, 6],
      released: [7, 3, 7],
      address: [0, 400, 100],
      size_bytes: [100, 200, 50],
      layer: [1, 2, 0],
      category: [0, 1, 1],
      stack: [0, 0, 1],
    }),
    segments: encodeDeltas({ born: [0], freed: [7], address: [0], size_bytes: [1000], stream: [0] }),
    step_counters: {
      skipped_event_count: [1, 0, 0],
      event_count: [10, 10, 10],
      events_after_peak: [5, 5, 5],
      peak_above_end_bytes: [200, 400, 50],
      end_change_bytes: [100, 0, 0],
      end_range_change_bytes: [0, 0, 0],
      reserved_change_bytes: [1000, 0, 0],
      reserved_range_change_bytes: [0, 0, 0],
      input_shapes: [0, 0, 0],
    },
  };
}

export function encodeView(devices = [createEncodedDevice()]) {
  const view = {
    devices,
    first_device: 0,
    findings: [],
    categories: [{ label: "parameters" }, { label: "activations" }, { label: "unused" }],
    phases: [{ label: "other" }, { label: "forward" }],
    lines: [{}],
    line_labels: ["line 1", "(no line)"],
    stacks: [[0], []],
  };
  return deflateSync(JSON.stringify(view)).toString("base64");
}

export async function createView() {
  const view = await decodeView(encodeView());
  return { view, device: view.devices[0], findEventRow: (event) => view.devices[0].moments.event.indexOf(event) };
}
