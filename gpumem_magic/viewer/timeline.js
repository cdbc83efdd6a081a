// The stacked chart of memory over time.
import { bridgeNarrowIntervals, computeStackedTops, sampleRows } from "./bands.js";
import {
  AXIS_WIDTH_PX,
  computeLabelStride,
  createByteScale,
  createPositionScale,
  drawByteAxis,
  drawText,
  fillBetween,
  fillRectangle,
  prepareSurface,
} from "./canvas.js";
import { createInteractiveChart } from "./chart-interaction.js";
import { findRow, UNKNOWN } from "./columns.js";
import { describeDetail, describeTotals, drawCounters } from "./counters.js";
import { createElement, createSwatch } from "./dom.js";
import { formatBytes } from "./format.js";
import { describePosition, findEventPosition, getRowCenter, isSampledEvent } from "./positions.js";
import { listenForStepKeys } from "./step-navigation.js";
import { memoize } from "./store.js";

export const PLOT_TOP_PX = 6;
export const RULER_PX = 34;
const OOM_LABEL_PX = 170;

/** @param {DerivedState} derived @param {Tooltip} tooltip */
export function createTimeline(derived, tooltip) {
  const { store } = derived;
  const canvas = createElement("canvas.timeline", {
    tabindex: 0,
    role: "slider",
    "aria-label": "Memory timeline; arrow keys move the cursor",
  });
  const getColumns = memoize(
    () => [store.device, store.range, store.layoutVersion],
    () =>
      bridgeNarrowIntervals(
        store.device,
        sampleRows(store.device, store.range, Math.max(1, canvas.clientWidth - AXIS_WIDTH_PX)),
      ),
  );
  const getReservedBytes = memoize(
    () => [getColumns()],
    () => {
      const { max_reserved_bytes } = store.device.moments;
      const rows = sampleRows(store.device, store.range, getColumns().length, max_reserved_bytes);
      return Float64Array.from(rows, (row) => max_reserved_bytes[row]);
    },
  );
  const getTops = memoize(
    () => [getColumns(), derived.getBands()],
    () => computeStackedTops(store.device, derived.getBands(), getColumns()),
  );
  const createScale = () => createByteScale(store.device.top_bytes, PLOT_TOP_PX, canvas.clientHeight - RULER_PX);
  /** @param {number} x @param {number} y */
  const hitTest = (x, y) => {
    const column = Math.floor(x - AXIS_WIDTH_PX);
    const toY = createScale();
    const hasBands = y <= toY(0) && isSampledEvent(store.device, getColumns()[column]);
    const band = !hasBands ? -1 : getTops().findIndex((top) => toY(top[column]) <= y);
    return { column, band, row: getColumns()[column] };
  };

  store.watch(
    () => [getTops(), derived.getDimmedBands(), store.cursor, store.notes],
    () => {
      canvas.setAttribute("aria-valuenow", String(store.cursorEvent));
      canvas.setAttribute("aria-valuetext", describePosition(store.view, store.device, store.cursorPosition));
      const surface = prepareSurface(canvas);
      if (!surface) return;
      const toY = createScale();
      drawByteAxis(surface, store.device.byte_ticks, toY);
      surface.context.rect(AXIS_WIDTH_PX, 0, surface.width, surface.height);
      surface.context.clip();
      drawReserved(surface, derived, getColumns(), getReservedBytes(), toY);
      drawCounters(surface, store.device, getColumns(), toY);
      drawBands(surface, derived, getColumns(), getTops(), toY);
      drawRuler(surface, derived, toY(0));
      markIntervals(surface, derived, getColumns(), toY(0));
      drawMarksAndNotes(surface, derived, toY(0));
      drawIndicators(surface, derived, toY);
    },
  );
  tooltip.attachTo(canvas, (x, y) => {
    const { column, band, row } = hitTest(x, y);
    if (row === undefined) return null;
    const { view, device } = store;
    const location = [describePosition(view, device, device.moments.position[row]), describeDetail(device, row)];
    const [allocated, suffix, ...others] = describeTotals(device, row);
    const lines = [location.filter(Boolean).join(" · "), allocated + suffix, ...others];
    if (band < 0) return lines;
    const { colour: color, label } = derived.getBands().list[band];
    const bytes = getTops()[band][column] - (band ? getTops()[band - 1][column] : 0);
    return [createElement("b", {}, createSwatch(color), `${formatBytes(bytes)} · ${label}`), ...lines];
  });
  canvas.addEventListener("dblclick", (event) => {
    const node = derived.getBands().list[hitTest(event.offsetX, event.offsetY).band]?.node;
    if (node !== undefined && store.tree.parent.includes(node)) store.setExpanded(node, true);
  });
  listenForStepKeys(store, canvas);
  return createInteractiveChart(store, canvas, getColumns);
}

/** @param {Surface} surface @param {DerivedState} derived @param {Int32Array} columns @param {Float64Array[]} tops @param {(bytes: number) => number} toY */
function drawBands(surface, derived, columns, tops, toY) {
  for (const [band, { colour: color }] of derived.getBands().list.entries()) {
    const getTopY = (/** @type {number} */ column) => toY(tops[band][column]);
    const getBottomY = (/** @type {number} */ column) => toY(band ? tops[band - 1][column] : 0);
    fillBetween(surface, color, derived.getDimmedBands()[band] ? 0.22 : 1, columns.length, getTopY, getBottomY);
  }
}

/** The line has a gap where the value is unknown.
 * @param {Surface} surface @param {DerivedState} derived @param {Int32Array} columns @param {Float64Array} reservedBytes @param {(bytes: number) => number} toY */
function drawReserved(surface, derived, columns, reservedBytes, toY) {
  const { context, textColor } = surface;
  const { range, device } = derived.store;
  if (reservedBytes.some((bytes) => bytes > device.top_bytes)) return;
  const isKnown = (/** @type {number} */ column) => reservedBytes[column] >= 0;
  const getTopY = (/** @type {number} */ column) => toY(Math.max(0, device.moments.top_bytes[columns[column]]));
  const getReservedY = (/** @type {number} */ column) =>
    isKnown(column) ? toY(reservedBytes[column]) : getTopY(column);
  const hasCache = (/** @type {number} */ column) => device.moments.peak_bytes[columns[column]] !== UNKNOWN;
  fillBetween(
    surface,
    textColor,
    0.06,
    columns.length,
    (column) => (hasCache(column) ? getReservedY : getTopY)(column),
    getTopY,
  );
  context.beginPath();
  for (const column of columns.keys()) {
    if (!isKnown(column)) continue;
    const [x, y] = [AXIS_WIDTH_PX + column, getReservedY(column) - 0.5];
    if (isKnown(column - 1)) context.lineTo(x, y);
    else context.moveTo(x, y);
    context.lineTo(x + 1, y);
  }
  context.strokeStyle = textColor;
  context.globalAlpha = 0.55;
  context.stroke();
  const peakX = createPositionScale(range, surface.width).toX(device.peak_position);
  const labelColumn = [0.5, 0.3, 0.7, 0.15, 0.85]
    .map((fraction) => Math.floor(fraction * columns.length))
    .filter((column) => Math.abs(AXIS_WIDTH_PX + column - peakX) > 80)
    .find((column) => [0, 25, 50].every((offset) => getTopY(column + offset) > getReservedY(column) + 16));
  if (labelColumn) drawText(surface, "reserved", AXIS_WIDTH_PX + labelColumn, getReservedY(labelColumn) + 9);
  context.globalAlpha = 1;
}

/** Draws the phases under the chart, and the step labels below them.
 * @param {Surface} surface @param {DerivedState} derived @param {number} baseY */
function drawRuler(surface, { store }, baseY) {
  const { phases, steps } = store.device;
  const [start, end] = store.range;
  const { toX } = createPositionScale(store.range, surface.width);
  for (let row = Math.max(0, findRow(phases.start, start)); phases.start[row] < end; row++) {
    const left = Math.max(AXIS_WIDTH_PX, toX(phases.start[row]));
    const width = Math.min(surface.width, toX(phases.start[row + 1] ?? end)) - left;
    const { label, colour: color } = store.view.phases[phases.phase[row]];
    if (width > 0.5) fillRectangle(surface, color, 0.4, [left, baseY + 3, width, 13]);
    const labelFits = phases.phase[row] && surface.context.measureText(label).width + 4 < width;
    if (labelFits) drawText(surface, label, left + width / 2, baseY + 10, { align: "center", opacity: 0.9 });
  }
  const first = Math.max(0, findRow(steps.start, start));
  const visibleStepCount = findRow(steps.start, end) - first + 1;
  const stride = computeLabelStride(
    (surface.width - AXIS_WIDTH_PX) / visibleStepCount,
    46 + 6 * Math.max(3, String(first + visibleStepCount).length),
  );
  for (let row = first, nextLabelX = 0, nextNumber = 0; steps.start[row] < end; row++) {
    const x = Math.max(AXIS_WIDTH_PX, Math.round(toX(steps.start[row])));
    if (x < nextLabelX || (row === first && toX(steps.end[row]) < x + 50 && steps.start[row] < start)) continue;
    if (row + 1 < nextNumber) continue;
    nextNumber = (Math.floor((row + 1) / stride) + 1) * stride;
    const label = `step ${row + 1}`;
    fillRectangle(surface, surface.textColor, 0.25, [x, PLOT_TOP_PX, 1, surface.height]);
    drawText(surface, label, x + 4, baseY + 26);
    nextLabelX = x + surface.context.measureText(label).width + 8;
  }
}

/** Grays out the ruler under intervals, whose phases are unknown.
 * @param {Surface} surface @param {DerivedState} derived @param {Int32Array} columns @param {number} baseY */
function markIntervals(surface, { store }, columns, baseY) {
  const { device } = store;
  const getLabel = (/** @type {number} */ column) => {
    if (column >= columns.length || isSampledEvent(device, columns[column])) return "";
    return device.moments.top_bytes[columns[column]] === UNKNOWN ? "unknown" : "counters only";
  };
  for (let first = 0, end = 1; first < columns.length; first = end++) {
    const label = getLabel(first);
    if (!label) continue;
    while (getLabel(end) === label) end++;
    const [left, width] = [AXIS_WIDTH_PX + first, end - first];
    surface.context.clearRect(left, baseY + 3, width, 13);
    fillRectangle(surface, surface.textColor, 0.12, [left, baseY + 3, width, 13]);
    if (width > 80) drawText(surface, label, left + width / 2, baseY + 10, { align: "center" });
  }
}

/** Draws each `gm.mark()` with its label, and each note with its number.
 * @param {Surface} surface @param {DerivedState} derived @param {number} baseY */
function drawMarksAndNotes(surface, { store }, baseY) {
  const { device, view } = store;
  const { toX } = createPositionScale(store.range, surface.width);
  const getMarkerX = (/** @type {number} */ position) =>
    Math.min(surface.width - 1, toX(getRowCenter(device, position)));
  let nextLabelX = AXIS_WIDTH_PX;
  for (const { position, label } of device.marks) {
    const x = getMarkerX(position);
    if (x < nextLabelX || position >= store.range[1]) continue;
    const width = surface.context.measureText(label).width;
    for (let y = PLOT_TOP_PX; y < baseY; y += 6) fillRectangle(surface, surface.textColor, 0.7, [x, y, 1, 3]);
    drawText(surface, label, x + width + 4 > surface.width ? x - width - 4 : x + 4, PLOT_TOP_PX, { opacity: 1 });
    nextLabelX = x + width + 8;
  }
  for (const [index, note] of store.notes.filter(({ text }) => text).entries()) {
    if (note.event === null || note.device !== device.name) continue;
    const position = findEventPosition(device, note.event);
    if (position >= store.range[1]) continue;
    const x = getMarkerX(position);
    const flagX = Math.min(x, surface.width - 16);
    fillRectangle(surface, view.note_colour, 1, [x, 0, 1, baseY]);
    fillRectangle(surface, view.note_colour, 1, [flagX, 0, 16, 14]);
    drawText(surface, String(index + 1), flagX + 8, 7, { align: "center", color: "#fff", opacity: 1 });
  }
}

/** Draws the memory limit, the cursor, OOM events and the peak.
 * @param {Surface} surface @param {DerivedState} derived @param {(bytes: number) => number} toY */
function drawIndicators(surface, { store }, toY) {
  const { device } = store;
  const oomColor = store.view.failure_colour;
  const { toX } = createPositionScale(store.range, surface.width);
  const getAllocatedBytes = (/** @type {number} */ position) =>
    device.moments.top_bytes[findRow(device.moments.position, position)];
  /** @param {string} text @param {number} x @param {number} y @param {string} color */
  const drawSideLabel = (text, x, y, color) => {
    const side = x > surface.width - Math.max(150, surface.context.measureText(text).width + 8) ? -1 : 1;
    const options = { align: /** @type {CanvasTextAlign} */ (side > 0 ? "left" : "right"), color, opacity: 1 };
    if (x >= AXIS_WIDTH_PX && x <= surface.width) drawText(surface, text, x + 8 * side, Math.max(6, y), options);
  };
  const limitY =
    device.ceiling && device.ceiling.size_bytes <= device.top_bytes ? toY(device.ceiling.size_bytes) : Infinity;
  if (device.ceiling && limitY < Infinity) {
    for (let x = AXIS_WIDTH_PX; x < surface.width; x += 8) fillRectangle(surface, oomColor, 1, [x, limitY - 1, 5, 1]);
    const labelPx = surface.context.measureText(device.ceiling.label).width;
    const isClipped = AXIS_WIDTH_PX + 8 + labelPx > surface.width;
    const label = isClipped ? device.ceiling.label.split(", minus")[0] : device.ceiling.label;
    // In a narrow chart, the label of the OOM takes the same line.
    const isCrowded = device.headline.is_failure && AXIS_WIDTH_PX + labelPx + OOM_LABEL_PX > surface.width;
    const labelY = Math.max(6, limitY - (isCrowded ? 22 : 8));
    drawText(surface, label, AXIS_WIDTH_PX + 8, labelY, { color: oomColor, opacity: 1 });
  }
  if (!isSampledEvent(device, store.cursor)) {
    const [left, right] = [store.cursorPosition, device.moments.position[store.cursor + 1]].map(toX);
    fillRectangle(surface, store.view.categories[0].colour, 0.15, [left, 0, right - left, toY(0)]);
  }
  fillRectangle(surface, surface.textColor, 0.9, [
    Math.min(surface.width - 1, Math.floor(toX(getRowCenter(device, store.cursorPosition)))),
    0,
    1,
    toY(0) + 16,
  ]);
  for (const { position, requested_bytes, fatal } of device.failures) {
    const x = Math.min(surface.width - 3, toX(getRowCenter(device, position)));
    const [bottom, top] = [toY(getAllocatedBytes(position)), toY(getAllocatedBytes(position) + requested_bytes)];
    fillRectangle(surface, oomColor, fatal ? 1 : 0.6, [x - 3, Math.min(top, bottom - 4), 6, Math.max(4, bottom - top)]);
    if (fatal) drawSideLabel(`OOM: ${formatBytes(requested_bytes)} requested`, x, Math.min(top, limitY) - 8, oomColor);
  }
  const [peakX, peakY] = [
    toX(getRowCenter(device, device.peak_position)),
    toY(getAllocatedBytes(device.peak_position)),
  ];
  if (device.headline.is_failure && Math.abs(peakX - toX(device.focus_position)) < 150) return;
  surface.context.beginPath();
  surface.context.arc(peakX, peakY, 3, 0, 2 * Math.PI);
  surface.context.fillStyle = surface.textColor;
  surface.context.fill();
  drawSideLabel(device.is_peak_missing ? "highest recorded" : "peak", peakX, peakY - 7, surface.textColor);
}
