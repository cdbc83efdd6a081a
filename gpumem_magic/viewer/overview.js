// A minimap of the whole run that highlights the visible range. Dragging it pans the timeline.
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
import { UNKNOWN } from "./columns.js";
import { hatchColumns } from "./counters.js";
import { createElement } from "./dom.js";
import { memoize } from "./store.js";

/** @param {Store} store */
export function createOverview(store) {
  const canvas = createElement("canvas.overview", { "aria-hidden": true });
  const getColumns = memoize(
    () => [store.device, canvas.clientWidth],
    () => sampleRows(store.device, store.fullRange, Math.max(1, canvas.clientWidth - AXIS_WIDTH_PX)),
  );
  store.watch(
    () => [store.device, store.range, store.layoutVersion],
    () => {
      const surface = prepareSurface(canvas);
      if (!surface) return;
      const { textColor, width, height } = surface;
      const { top_bytes, peak_bytes } = store.device.moments;
      const rows = getColumns();
      const { toX } = createPositionScale(store.fullRange, width);
      const toY = createByteScale(
        rows.reduce((highest, row) => Math.max(highest, top_bytes[row]), 1),
        2,
        height,
      );
      const getTopY = (/** @type {number} */ column) => toY(Math.max(0, top_bytes[rows[column]]));
      drawText(surface, "whole run", AXIS_WIDTH_PX - 6, height / 2, { align: "right" });
      hatchColumns(surface, rows.length, (column) => peak_bytes[rows[column]] === UNKNOWN, 0, getTopY);
      fillBetween(surface, textColor, 0.2, rows.length, getTopY, () => height);
      const [left, right] = store.range.map(toX);
      const accent = store.view.categories[0].colour;
      fillRectangle(surface, accent, 0.18, [left, 0, right - left, height]);
      for (const x of [Math.min(left, width - 2), right - 2]) fillRectangle(surface, accent, 1, [x, 0, 2, height]);
    },
  );
  const centerRangeOnPointer = (/** @type {PointerEvent} */ event) => {
    if (event.buttons !== 1) return;
    canvas.setPointerCapture(event.pointerId);
    const length = store.range[1] - store.range[0];
    store.setRange(
      createPositionScale(store.fullRange, canvas.clientWidth).toPosition(event.offsetX) - length / 2,
      length,
    );
  };
  canvas.addEventListener("pointerdown", centerRangeOnPointer);
  canvas.addEventListener("pointermove", centerRangeOnPointer);
  return canvas;
}
