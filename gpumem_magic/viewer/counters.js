// Draws and describes the rows that have counters, or no data, instead of blocks.
import { AXIS_WIDTH_PX, fillBetween, fillHatch } from "./canvas.js";
import { findRow, UNKNOWN } from "./columns.js";
import { createElement, createSwatch } from "./dom.js";
import { formatByteRange, formatBytes } from "./format.js";
import { findStep, isSampledEvent } from "./positions.js";

/** Mid gray is visible on light and dark pages. */
const COUNTER_COLOR = "#7d8794";
const [END_COLOR, END_BOUND_COLOR, COUNTER_PEAK_COLOR] = ["", "b0", "66"].map((alpha) => COUNTER_COLOR + alpha);

/** @param {Surface} surface @param {Device} device @param {Int32Array} columns @param {(bytes: number) => number} toY */
export function drawCounters(surface, device, columns, toY) {
  const { peak_bytes, min_end_bytes, max_end_bytes, top_bytes } = device.moments;
  /** @param {Float64Array} values */
  const createEdge = (values) => (/** @type {number} */ column) =>
    toY(isSampledEvent(device, columns[column]) ? 0 : Math.max(0, values[columns[column]]));
  const [getEndY, getBoundY, getTopY] = [min_end_bytes, max_end_bytes, top_bytes].map(createEdge);
  hatchColumns(surface, columns.length, (column) => peak_bytes[columns[column]] === UNKNOWN, toY(Infinity), getTopY);
  fillBetween(surface, END_COLOR, 1, columns.length, getEndY, () => toY(0));
  fillBetween(surface, END_BOUND_COLOR, 1, columns.length, getBoundY, getEndY);
  fillBetween(surface, COUNTER_PEAK_COLOR, 1, columns.length, getTopY, getBoundY);
}

/** Hatching reaches the top of the chart, so that it suggests no value.
 * @param {Surface} surface @param {number} count @param {(column: number) => boolean} isUnknown
 * @param {number} topY @param {(column: number) => number} getBottomY */
export function hatchColumns(surface, count, isUnknown, topY, getBottomY) {
  const area = new Path2D();
  for (let column = 0; column < count; column++)
    if (isUnknown(column)) area.rect(AXIS_WIDTH_PX + column, topY, 1, getBottomY(column) - topY);
  fillHatch(surface, area);
}

/** The allocated bytes of a row, the text that follows them, and any further values.
 * @param {Device} device @param {number} row */
export function describeTotals(device, row) {
  const { moments } = device;
  const reserved = formatByteRange(moments.min_reserved_bytes[row], moments.max_reserved_bytes[row]);
  if (isSampledEvent(device, row))
    return [formatBytes(moments.allocated_bytes[row]), ` allocated, ${reserved} reserved`];
  if (moments.top_bytes[row] === UNKNOWN) return ["memory unknown", ""];
  const end = formatByteRange(moments.min_end_bytes[row], moments.max_end_bytes[row]);
  const peak = formatByteRange(moments.peak_bytes[row], moments.peak_bytes[row]);
  if (moments.max_end_bytes[row] === UNKNOWN) return [peak, ` allocated at most, ${reserved} reserved`];
  return [end, " allocated at step end", `peak ${peak}, reserved ${reserved}`];
}

/** Such as "counters only". Empty for a sampled event. @param {Device} device @param {number} row */
export function describeDetail(device, row) {
  if (isSampledEvent(device, row)) return "";
  const { moments, steps } = device;
  if (moments.top_bytes[row] === UNKNOWN) return "no data";
  const step = findStep(device, moments.position[row]);
  const isPartial =
    moments.event[row] > steps.start_event[step] + 1 || moments.event[row + 1] < steps.end_event[step] - 1;
  return isPartial ? "counters for part of the step" : "counters only";
}

/** Legend rows for the intervals in the visible range, with their values at the cursor. @param {Store} store */
export function createCounterLegend({ device, range, cursor }) {
  const { position, peak_bytes, min_end_bytes, max_end_bytes } = device.moments;
  let [hasInterval, hasUnknown] = [!isSampledEvent(device, cursor), false];
  for (let row = Math.max(0, findRow(position, range[0])); position[row] < range[1] && !hasUnknown; row++) {
    hasInterval ||= !isSampledEvent(device, row);
    hasUnknown = peak_bytes[row] === UNKNOWN;
  }
  /** @param {HTMLElement} swatch @param {string} label @param {string} value */
  const createRow = (swatch, label, value) =>
    createElement(
      "div.row",
      {},
      swatch,
      createElement("span.truncate", {}, label),
      createElement("span.size", {}, !isSampledEvent(device, cursor) && value),
    );
  const backgroundImage = `repeating-linear-gradient(135deg, ${COUNTER_COLOR} 0 1px, transparent 1px 3px)`;
  if (!hasInterval) return [];
  return [
    hasUnknown && createRow(createElement("span.swatch", { style: { backgroundImage } }), "unknown", ""),
    createRow(createSwatch(COUNTER_PEAK_COLOR), "peak", formatByteRange(peak_bytes[cursor], peak_bytes[cursor])),
    createRow(createSwatch(END_COLOR), "step end", formatByteRange(min_end_bytes[cursor], max_end_bytes[cursor])),
  ];
}

/** What a tab shows instead of blocks while the cursor is on an interval. @param {Store} store */
export function createIntervalNotice(store) {
  /** @param {string} label @param {number} direction */
  const createButton = (label, direction) => {
    const onclick = () => {
      let row = store.cursor;
      while (!isSampledEvent(store.device, row)) row += direction;
      store.moveCursor(store.device.moments.position[row]);
    };
    return createElement("button", { onclick }, label);
  };
  return createElement(
    "div.notice",
    {},
    createElement(
      "p.muted",
      { style: { margin: "6px 4px" } },
      "Layers, source lines and blocks are unknown at the cursor.",
    ),
    createElement(
      "div.group",
      { style: { width: "fit-content", margin: "0 4px" } },
      createButton("◂ previous detailed event", -1),
      createButton("next detailed event ▸", 1),
    ),
  );
}
