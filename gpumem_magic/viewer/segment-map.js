// The allocator's segments at the cursor, drawn end to end with their allocated and free blocks.
import { AXIS_WIDTH_PX, drawText, fillRectangle, prepareSurface } from "./canvas.js";
import { createElement, createSwatch } from "./dom.js";
import { formatBytes } from "./format.js";
import { findLiveRows } from "./positions.js";

const MAP_ROW_COUNT = 8;
const ROW_GAP_PX = 5;

/** @typedef {{offset: number, size: number, allocation: number}} Block
 * `allocation` is a row index of `device.allocations`, or -1 for a free block. */
/** @typedef {{size: number, stream: number, freeBytes: number, blocks: Block[]}} Segment */

/** The segments at row `cursor`, largest first. @param {Device} device @param {number} cursor @returns {Segment[]} */
export function computeSegmentLayout({ segments, allocations }, cursor) {
  const compareByAddress =
    (/** @type {Float64Array} */ address) => (/** @type {number} */ a, /** @type {number} */ b) =>
      address[a] - address[b];
  const liveAllocations = findLiveRows(allocations.born, allocations.released, cursor).sort(
    compareByAddress(allocations.address),
  );
  let next = 0;
  const layout = findLiveRows(segments.born, segments.freed, cursor)
    .sort(compareByAddress(segments.address))
    .map((row) => {
      const size = segments.size_bytes[row];
      /** @type {Block[]} */
      const blocks = [];
      let [endOffset, freeBytes] = [0, size];
      for (; allocations.address[liveAllocations[next]] < segments.address[row] + size; next++) {
        const allocation = liveAllocations[next];
        const offset = allocations.address[allocation] - segments.address[row];
        if (offset > endOffset) blocks.push({ offset: endOffset, size: offset - endOffset, allocation: -1 });
        blocks.push({ offset, size: allocations.size_bytes[allocation], allocation });
        endOffset = offset + allocations.size_bytes[allocation];
        freeBytes -= allocations.size_bytes[allocation];
      }
      if (size > endOffset) blocks.push({ offset: endOffset, size: size - endOffset, allocation: -1 });
      return { size, stream: segments.stream[row], freeBytes, blocks };
    });
  return layout.sort((a, b) => b.size - a.size);
}

/** @param {DerivedState} derived @param {Tooltip} tooltip
 * @param {() => Segment[]} getSegments @param {() => Segment[]} getPinnedSegments */
export function createSegmentMap(derived, tooltip, getSegments, getPinnedSegments) {
  const { store } = derived;
  const canvas = createElement("canvas.map", {
    role: "img",
    "aria-label": "Segments with their allocated and free blocks",
  });
  /** @type {{box: number[], segment: Segment, block: Block}[]} */
  let drawnBlocks = [];
  const draw = () => {
    const surface = prepareSurface(canvas);
    if (!surface) return;
    const { moments } = store.device;
    const [rowWidth, rowPitch] = [surface.width - AXIS_WIDTH_PX, surface.height / MAP_ROW_COUNT];
    const gapPx = Math.min(6, (0.15 * MAP_ROW_COUNT * rowWidth) / getSegments().length);
    // A free block that exceeds all other blocks combined is truncated to one row, so that those stay visible.
    const largestBytes = moments.largest_hole_bytes[store.cursor];
    const otherBytes = moments.max_reserved_bytes[store.cursor] - largestBytes;
    const truncatedBytes =
      otherBytes && largestBytes > otherBytes ? largestBytes - otherBytes / (MAP_ROW_COUNT - 1) : 0;
    const pxPerByte =
      (MAP_ROW_COUNT * rowWidth - gapPx * getSegments().length) / (otherBytes + largestBytes - truncatedBytes);
    /** Splits a pixel range into one rectangle per row. @param {number} fromPx @param {number} lengthPx */
    const computeWrappedBoxes = (fromPx, lengthPx) => {
      const boxes = [];
      for (let row = Math.floor(fromPx / rowWidth); row * rowWidth < fromPx + lengthPx; row++) {
        const [left, right] = [
          Math.max(0, fromPx - row * rowWidth),
          Math.min(rowWidth, fromPx + lengthPx - row * rowWidth),
        ];
        boxes.push([
          AXIS_WIDTH_PX + left,
          Math.round(row * rowPitch) + 1,
          right - left,
          Math.round(rowPitch) - ROW_GAP_PX,
        ]);
      }
      return boxes;
    };
    drawnBlocks = [];
    let offsetPx = 0;
    for (const segment of getSegments()) {
      const startPx = offsetPx;
      for (const block of segment.blocks) {
        const lengthPx =
          (block.size - (block.allocation < 0 && block.size === largestBytes ? truncatedBytes : 0)) * pxPerByte;
        for (const box of computeWrappedBoxes(offsetPx, lengthPx)) drawnBlocks.push({ box, segment, block });
        offsetPx += lengthPx;
      }
      for (const [x, y, width, height] of computeWrappedBoxes(startPx, offsetPx - startPx)) {
        fillRectangle(surface, surface.textColor, 0.55, [x, y + height + 1, width, 1]);
      }
      offsetPx += gapPx;
    }
    const largest = drawnBlocks.find(({ block }) => block.allocation < 0 && block.size === largestBytes)?.block;
    const largestLabel = truncatedBytes ? "largest free block (truncated)" : "largest free block";
    for (const { box, block } of drawnBlocks)
      drawBlock(surface, derived, box, block, block === largest ? largestLabel : "");
    for (const [rank, segment] of getPinnedSegments().entries()) {
      const first = drawnBlocks.find((entry) => entry.segment === segment && entry.block.allocation >= 0);
      if (first) drawBadge(surface, String(rank + 1), first.box);
    }
    drawText(surface, "segments", AXIS_WIDTH_PX - 6, rowPitch / 2, { align: "right" });
  };
  tooltip.attachTo(canvas, (x, y) => {
    const hovered = drawnBlocks.find(
      ({ box }) => x >= box[0] && x <= box[0] + Math.max(1, box[2]) && y >= box[1] && y <= box[1] + box[3],
    );
    return hovered ? describeBlock(derived, hovered.segment, hovered.block) : null;
  });
  return { canvas, draw };
}

/** @param {Surface} surface @param {DerivedState} derived @param {number[]} box @param {Block} block
 * @param {string} title empty except for the largest free block */
function drawBlock(surface, derived, box, block, title) {
  const [x, y, width, height] = box;
  if (block.allocation >= 0) {
    const band = derived.getBands().bandByAllocation[block.allocation];
    const drawnWidth = width > 4 ? width - 0.7 : Math.max(0.6, width);
    fillRectangle(surface, derived.getBands().list[band].colour, derived.getDimmedBands()[band] ? 0.22 : 1, [
      x,
      y,
      drawnWidth,
      height,
    ]);
    return;
  }
  fillRectangle(surface, surface.textColor, 0.1, box);
  if (title) {
    surface.context.strokeStyle = surface.textColor;
    surface.context.strokeRect(x + 0.5, y + 0.5, Math.max(0, width - 1), height - 1);
  }
  const labels = [`${title && `${title}, `}${formatBytes(block.size)}`, formatBytes(block.size)];
  const label = labels.find((text) => surface.context.measureText(text).width + 20 < width);
  if (label) drawText(surface, label, x + width / 2, y + height / 2 + 1, { align: "center" });
}

/** @param {Surface} surface @param {string} text @param {number[]} box */
function drawBadge(surface, text, [x, y, width, height]) {
  const centerX = Math.min(surface.width - 7, x + width / 2);
  surface.context.beginPath();
  surface.context.arc(centerX, y + height / 2, 6.5, 0, 2 * Math.PI);
  surface.context.fillStyle = "#202124";
  surface.context.fill();
  drawText(surface, text, centerX, y + height / 2 + 1, { align: "center", color: "#fff", opacity: 1 });
}

/** @param {DerivedState} derived @param {Segment} segment @param {Block} block */
function describeBlock({ store, getBands }, segment, { size, allocation }) {
  const { view, device } = store;
  const stream = segment.stream ? `, stream ${segment.stream}` : "";
  const segmentText = `in a ${formatBytes(segment.size)} segment with ${formatBytes(segment.freeBytes)} free${stream}`;
  if (allocation < 0) return [createElement("b", {}, `${formatBytes(size)} free block`), segmentText];
  const { layer, category, stack, freed } = device.allocations;
  const color = getBands().list[getBands().bandByAllocation[allocation]].colour;
  return [
    createElement("b", {}, createSwatch(color), `${formatBytes(size)} · ${view.layers[layer[allocation]]}`),
    view.categories[category[allocation]].label +
      (freed[allocation] <= store.cursor ? ", freed but in use on another stream" : ""),
    view.line_labels[view.stacks[stack[allocation]][0] ?? view.lines.length],
    segmentText,
  ];
}
