// Decodes the steps, and adds a row to `moments` for each interval of events between sampled events.
import { findRow, interpolate, UNKNOWN } from "./columns.js";

/** @param {Device & EncodedDevice} device whose columns are already delta-decoded */
export function addIntervals(device) {
  const { moments } = device;
  const events = Float64Array.from([...moments.event, moments.event[moments.event.length - 1] + 1]);
  const positions = Float64Array.from([...moments.position, device.end]);
  const toPosition = (/** @type {number} */ event) => interpolate(events, positions, event);
  const counters = device.step_counters
    ? decodeSteps(device.step_counters)
    : decodeLegacySteps(device, (position) => interpolate(positions, events, position));
  device.steps = { ...counters, start: counters.start_event.map(toPosition), end: counters.end_event.map(toPosition) };
  mergeRows(device, findIntervals(device), toPosition);
}

/** Reverses Python's encoding of `step_counters`. @param {NonNullable<EncodedDevice["step_counters"]>} encoded */
function decodeSteps(encoded) {
  const steps = createSteps(encoded.event_count.length);
  let [endEvent, endBytes, endRangeBytes, reservedBytes, reservedRangeBytes] = [0, 0, 0, 0, 0];
  for (const [index, eventCount] of encoded.event_count.entries()) {
    endEvent += encoded.skipped_event_count[index] + eventCount;
    endBytes += encoded.end_change_bytes[index];
    endRangeBytes += encoded.end_range_change_bytes[index];
    reservedBytes += encoded.reserved_change_bytes[index];
    reservedRangeBytes += encoded.reserved_range_change_bytes[index];
    const aboveEndBytes = encoded.peak_above_end_bytes[index];
    steps.start_event[index] = endEvent - eventCount;
    steps.end_event[index] = endEvent;
    steps.peak_event[index] = endEvent - 1 - encoded.events_after_peak[index];
    steps.peak_bytes[index] = aboveEndBytes === UNKNOWN ? UNKNOWN : endBytes + aboveEndBytes;
    steps.min_end_bytes[index] = endBytes - endRangeBytes;
    steps.max_end_bytes[index] = endBytes;
    steps.min_reserved_bytes[index] = reservedBytes - reservedRangeBytes;
    steps.max_reserved_bytes[index] = reservedBytes;
    steps.input_shapes[index] = encoded.input_shapes[index];
  }
  return steps;
}

/** Outputs of earlier releases have positions, and past 2,000 steps only a sample. The other steps are unknown.
 * @param {EncodedDevice} device @param {(position: number) => number} toEvent */
function decodeLegacySteps(device, toEvent) {
  const legacy = /** @type {LegacySteps} */ (device.steps);
  const steps = createSteps(legacy.number.at(-1) ?? 0);
  for (const [row, number] of legacy.number.entries()) {
    const [index, firstMissing] = [number - 1, legacy.number[row - 1] ?? 0];
    const [previousEnd, start] = [toEvent(legacy.end[row - 1] ?? 0), toEvent(legacy.start[row])];
    const eventsPerStep = (start - previousEnd) / (index - firstMissing);
    for (let missing = firstMissing; missing < index; missing++) {
      steps.start_event[missing] = previousEnd + Math.round((missing - firstMissing) * eventsPerStep);
      steps.end_event[missing] = previousEnd + Math.round((missing + 1 - firstMissing) * eventsPerStep);
      steps.peak_event[missing] = steps.end_event[missing] - 1;
    }
    steps.start_event[index] = start;
    steps.end_event[index] = toEvent(legacy.end[row]);
    steps.peak_bytes[index] = legacy.peak_allocated_bytes[row];
    steps.peak_event[index] =
      steps.peak_bytes[index] === UNKNOWN ? steps.end_event[index] - 1 : toEvent(legacy.peak[row]);
    steps.min_end_bytes[index] = steps.max_end_bytes[index] = legacy.end_allocated_bytes[row];
    steps.min_reserved_bytes[index] = steps.max_reserved_bytes[index] = legacy.peak_reserved_bytes[row];
    steps.input_shapes[index] = legacy.input_shapes[row];
  }
  return steps;
}

const COUNTER_NAMES = /** @type {const} */ ([
  "peak_bytes",
  "min_end_bytes",
  "max_end_bytes",
  "min_reserved_bytes",
  "max_reserved_bytes",
]);

/** @template {string} Name @param {readonly Name[]} names @param {number} rowCount */
function createColumns(names, rowCount) {
  const entries = names.map((name) => [name, new Float64Array(rowCount).fill(UNKNOWN)]);
  return /** @type {Columns<Name>} */ (Object.fromEntries(entries));
}

/** @param {number} stepCount */
function createSteps(stepCount) {
  return createColumns(["start_event", "end_event", "peak_event", "input_shapes", ...COUNTER_NAMES], stepCount);
}

/** The first event and the end of each interval, as `compute_intervals` in Python finds them. @param {Device} device */
function findIntervals({ moments, steps }) {
  /** @type {[number, number][]} */
  const intervals = [];
  let step = 0;
  for (let row = 1; row < moments.event.length; row++) {
    for (let start = moments.event[row - 1] + 1; start < moments.event[row];) {
      while (steps.end_event[step] <= start) step++;
      const boundary = steps.start_event[step] > start ? steps.start_event[step] : steps.end_event[step];
      const end = Math.min(moments.event[row], boundary ?? Infinity);
      intervals.push([start, end]);
      start = end;
    }
  }
  return intervals;
}

/** @param {Device & EncodedDevice} device @param {[number, number][]} intervals @param {(event: number) => number} toPosition */
function mergeRows(device, intervals, toPosition) {
  const { moments } = device;
  const sampleColumnNames = /** @type {const} */ (["event", "position", "time_ms", "free_bytes", "largest_hole_bytes"]);
  const rowCount = moments.event.length + intervals.length;
  const rows = createColumns([...sampleColumnNames, ...COUNTER_NAMES, "allocated_bytes", "top_bytes"], rowCount);
  const rowBySample = new Float64Array(moments.event.length + 1).fill(rowCount);
  const reservedBytes = /** @type {EncodedDevice} */ (device).moments.reserved_bytes;
  for (let row = 0, sample = 0; row < rowCount; row++) {
    const interval = intervals[row - sample];
    if (interval && interval[0] < moments.event[sample]) {
      rows.event[row] = interval[0];
      rows.position[row] = toPosition(interval[0]);
      fillCounters(rows, row, device, interval);
      rows.top_bytes[row] = Math.max(rows.peak_bytes[row], rows.max_end_bytes[row]);
      continue;
    }
    for (const name of sampleColumnNames) rows[name][row] = moments[name][sample];
    rows.allocated_bytes[row] = rows.top_bytes[row] = rows.peak_bytes[row] = moments.allocated_bytes[sample];
    rows.min_reserved_bytes[row] = rows.max_reserved_bytes[row] = reservedBytes[sample];
    rowBySample[sample++] = row;
  }
  const { allocations, segments } = device;
  for (const column of [allocations.born, allocations.freed, allocations.released, segments.born, segments.freed])
    column.set(column.map((sample) => rowBySample[sample]));
  /** @type {Device} */ (device).moments = rows;
}

/** Sets only the values that occurred within the interval.
 * @param {Counters} rows @param {number} row @param {Device & EncodedDevice} device @param {[number, number]} interval */
function fillCounters(rows, row, { steps, partial_intervals: partial }, [start, end]) {
  const step = findRow(steps.end_event, start) + 1;
  const isInStep = steps.start_event[step] <= start;
  const hasEnd = isInStep && steps.end_event[step] - 1 <= end;
  if (isInStep && start <= steps.peak_event[step] && steps.peak_event[step] < end)
    rows.peak_bytes[row] = steps.peak_bytes[step];
  if (hasEnd) {
    rows.min_end_bytes[row] = steps.min_end_bytes[step];
    rows.max_end_bytes[row] = steps.max_end_bytes[step];
  }
  if (hasEnd && start <= steps.start_event[step] + 1) {
    rows.min_reserved_bytes[row] = steps.min_reserved_bytes[step];
    rows.max_reserved_bytes[row] = steps.max_reserved_bytes[step];
  }
  const partialRow = partial ? findRow(partial.event, start) : -1;
  if (partial?.event[partialRow] === start) {
    rows.peak_bytes[row] = partial.peak_bytes[partialRow];
    rows.min_reserved_bytes[row] = rows.max_reserved_bytes[row] = partial.reserved_bytes[partialRow];
  }
}
