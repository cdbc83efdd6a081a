// Lookups between the rows, events, steps and axis positions of a device.
import { findRow, UNKNOWN } from "./columns.js";

/** Whether `row` is a sampled event, which has blocks, rather than a counters-only interval.
 * @param {Device} device @param {number} row */
export function isSampledEvent({ moments }, row) {
  return moments.allocated_bytes[row] !== UNKNOWN;
}

/** The index of the step at a position, or -1. @param {Device} device @param {number} position */
export function findStep({ steps }, position) {
  const step = findRow(steps.end, position) + 1;
  return steps.start[step] <= position ? step : -1;
}

/** The position of the row that contains `event`. @param {Device} device @param {number} event */
export function findEventPosition({ moments }, event) {
  return moments.position[Math.max(0, findRow(moments.event, event))];
}

/** Indices of the lifetimes that include `cursor`.
 * @param {Float64Array} startRows ascending @param {Float64Array} endRows exclusive @param {number} cursor */
export function findLiveRows(startRows, endRows, cursor) {
  const rows = [];
  for (let row = 0; row < startRows.length && startRows[row] <= cursor; row++)
    if (endRows[row] > cursor) rows.push(row);
  return rows;
}

/** The center of the row that starts at `position`. A position inside a row is returned unchanged.
 * @param {Device} device @param {number} position */
export function getRowCenter({ moments, end }, position) {
  const row = findRow(moments.position, position);
  return position > moments.position[row] ? position : (position + (moments.position[row + 1] ?? end)) / 2;
}

/** Such as "step 2 · backward". @param {View} view @param {Device} device @param {number} position */
export function describePosition(view, device, position) {
  if (position === device.moments.position[0]) return "start";
  const step = findStep(device, position);
  const phase = device.phases.phase[findRow(device.phases.start, position)];
  const parts = [];
  if (step >= 0) parts.push(`step ${step + 1}`);
  if (phase && isSampledEvent(device, findRow(device.moments.position, position))) parts.push(view.phases[phase].label);
  return parts.join(" · ") || "outside steps";
}
