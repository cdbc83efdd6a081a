// Free blocks over time, the segments at the cursor, and the blocks that pin them.
import { sampleRows } from "./bands.js";
import {
  AXIS_WIDTH_PX,
  createByteScale,
  createPositionScale,
  drawText,
  fillBetween,
  fillRectangle,
  prepareSurface,
} from "./canvas.js";
import { createInteractiveChart } from "./chart-interaction.js";
import { createIntervalNotice, hatchColumns } from "./counters.js";
import { createElement, createStartTruncatedText, createSwatch, replaceChildrenKeepingFocus } from "./dom.js";
import { formatBytes } from "./format.js";
import { describePosition, getRowCenter, isSampledEvent } from "./positions.js";
import { computeSegmentLayout, createSegmentMap } from "./segment-map.js";
import { memoize } from "./store.js";

const MAX_PINNED_SEGMENTS = 3;

/** @typedef {import("./segment-map.js").Segment} Segment */

/** @param {DerivedState} derived @param {() => boolean} isVisible @param {Tooltip} tooltip */
export function createFragmentationPanel(derived, isVisible, tooltip) {
  const { store } = derived;
  const getSegments = memoize(
    () => [store.device, store.cursor],
    () => (isSampledEvent(store.device, store.cursor) ? computeSegmentLayout(store.device, store.cursor) : []),
  );
  const getPinnedSegments = memoize(
    () => [getSegments()],
    () =>
      getSegments()
        .filter(({ size, freeBytes }) => freeBytes < size && freeBytes > 0)
        .sort((a, b) => b.freeBytes - a.freeBytes)
        .slice(0, MAX_PINNED_SEGMENTS),
  );
  const map = createSegmentMap(derived, tooltip, getSegments, getPinnedSegments);
  const details = createElement("div.details");
  const notice = createIntervalNotice(store);
  store.watch(
    () => [isVisible(), derived.getDimmedBands(), store.cursor, store.layoutVersion],
    () => {
      if (!isVisible()) return;
      notice.hidden = isSampledEvent(store.device, store.cursor);
      map.canvas.style.display = notice.hidden ? "" : "none";
      if (!notice.hidden) return replaceChildrenKeepingFocus(details);
      map.draw();
      replaceChildrenKeepingFocus(
        details,
        ...createFreeBlockDetails(store),
        ...createPinnedSegmentDetails(store, getPinnedSegments()),
      );
    },
  );
  return createElement(
    "div.with-sidebar",
    {},
    createElement("div", {}, createFreeBlockChart(store, isVisible, tooltip), map.canvas, notice),
    details,
  );
}

/** @param {Store} store @param {() => boolean} isVisible @param {Tooltip} tooltip */
function createFreeBlockChart(store, isVisible, tooltip) {
  const canvas = createElement("canvas.free-blocks", {
    tabindex: 0,
    role: "img",
    "aria-label": "Free blocks over time; arrow keys move the cursor",
  });
  const getColumns = memoize(
    () => [store.device, store.range, canvas.clientWidth],
    () =>
      sampleRows(
        store.device,
        store.range,
        Math.max(1, canvas.clientWidth - AXIS_WIDTH_PX),
        store.device.moments.allocated_bytes,
      ),
  );
  store.watch(
    () => [isVisible(), store.device, store.range, store.cursor, store.layoutVersion],
    () => {
      const surface = isVisible() && prepareSurface(canvas);
      if (!surface) return;
      const { free_bytes, largest_hole_bytes } = store.device.moments;
      const rows = getColumns();
      const topBytes = rows.reduce((maxBytes, row) => Math.max(maxBytes, free_bytes[row]), 1);
      const isKnown = (/** @type {number} */ row) => isSampledEvent(store.device, row);
      const minLargestBytes = rows
        .filter(isKnown)
        .reduce((minBytes, row) => Math.min(minBytes, largest_hole_bytes[row]), topBytes);
      // A very large free block would hide the variation, so the axis then starts above zero.
      const baselineBytes =
        rows.some(isKnown) && 2 * minLargestBytes > topBytes
          ? Math.max(0, minLargestBytes - (topBytes - minLargestBytes) / 8 - 1)
          : 0;
      const scaleAboveBaseline = createByteScale(topBytes - baselineBytes, 6, surface.height - 6);
      const toY = (/** @type {number} */ bytes) => scaleAboveBaseline(Math.max(0, bytes - baselineBytes));
      const getLargestY = (/** @type {number} */ column) => toY(largest_hole_bytes[rows[column]]);
      const [largestColor, otherColor] = store.view.hole_colours;
      fillBetween(surface, largestColor, 1, rows.length, getLargestY, () => toY(baselineBytes));
      fillBetween(surface, otherColor, 0.8, rows.length, (column) => toY(free_bytes[rows[column]]), getLargestY);
      hatchColumns(
        surface,
        rows.length,
        (column) => !isKnown(rows[column]),
        toY(topBytes),
        () => toY(baselineBytes),
      );
      if (rows.some(isKnown))
        drawText(surface, formatBytes(topBytes), AXIS_WIDTH_PX - 4, toY(topBytes), { align: "right" });
      drawText(surface, "free", AXIS_WIDTH_PX - 6, surface.height / 2, { align: "right" });
      drawText(surface, baselineBytes ? formatBytes(baselineBytes) : "0", AXIS_WIDTH_PX - 4, toY(baselineBytes), {
        align: "right",
      });
      const x = Math.floor(
        createPositionScale(store.range, surface.width).toX(getRowCenter(store.device, store.cursorPosition)),
      );
      if (x >= AXIS_WIDTH_PX) fillRectangle(surface, surface.textColor, 0.9, [x, 0, 1, surface.height]);
    },
  );
  tooltip.attachTo(canvas, (x) => {
    const row = getColumns()[Math.floor(x - AXIS_WIDTH_PX)];
    if (row === undefined) return null;
    const { position, free_bytes, largest_hole_bytes } = store.device.moments;
    const location = describePosition(store.view, store.device, position[row]);
    if (!isSampledEvent(store.device, row)) return [createElement("b", {}, "Fragmentation unknown"), location];
    return [
      createElement("b", {}, `${formatFragmentation(store.device, row)} fragmented`),
      `${formatBytes(free_bytes[row])} in free blocks; the largest is ${formatBytes(largest_hole_bytes[row])}`,
      location,
    ];
  });
  return createInteractiveChart(store, canvas, getColumns);
}

/** @param {Device} device @param {number} row */
function formatFragmentation({ moments }, row) {
  const freeBytes = moments.free_bytes[row];
  return `${Math.round(freeBytes && 100 * (1 - moments.largest_hole_bytes[row] / freeBytes))}%`;
}

/** @param {Store} store */
function createFreeBlockDetails({ view, device, cursor, cursorPosition }) {
  const [freeBytes, largestBytes] = [device.moments.free_bytes[cursor], device.moments.largest_hole_bytes[cursor]];
  const oomEvent = device.failures.find(({ position }) => position === cursorPosition);
  /** @param {string} color @param {string} label @param {number} bytes */
  const createRow = (color, label, bytes) =>
    createElement(
      "div.row",
      {},
      createSwatch(color),
      createElement("span.truncate", {}, label),
      createElement("span.size", {}, formatBytes(bytes)),
    );
  const title = "The fraction of cached memory that is outside the largest free block";
  return [
    oomEvent && createRow(view.failure_colour, "failed allocation", oomEvent.requested_bytes),
    createRow(view.hole_colours[1], "other free", freeBytes - largestBytes),
    createRow(view.hole_colours[0], "largest free block", largestBytes),
    createElement(
      "div.row",
      { title },
      createElement("b", {}, "fragmentation"),
      createElement("b.size", {}, formatFragmentation(device, cursor)),
    ),
  ];
}

/** @param {Store} store @param {Segment[]} pinnedSegments */
function createPinnedSegmentDetails(store, pinnedSegments) {
  const { view } = store;
  const { layer, category } = store.device.allocations;
  const rows = pinnedSegments.map(({ size, freeBytes, blocks }, rank) => {
    const allocatedBlocks = blocks.filter((block) => block.allocation >= 0).sort((a, b) => b.size - a.size);
    const { allocation } = allocatedBlocks[0];
    const name = view.layers[layer[allocation]];
    const label = `${name} ${view.categories[category[allocation]].label}${allocatedBlocks.length > 1 ? ` +${allocatedBlocks.length - 1}` : ""}`;
    return createElement(
      "button.pinned-segment",
      { onclick: () => store.revealLayer(name), "data-key": rank, title: `Pinned by ${label}` },
      createElement("span.badge", {}, String(rank + 1)),
      createElement("span", {}, `${formatBytes(freeBytes)} free of ${formatBytes(size)}`),
      createStartTruncatedText(label),
    );
  });
  const title = "A segment can be returned to the driver only when all of its blocks are free";
  return rows.length ? [createElement("p.muted", { title }, "Pinned segments"), ...rows] : [];
}
