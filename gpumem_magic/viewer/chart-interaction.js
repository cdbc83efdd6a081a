// Pointer, wheel and keyboard handling for a chart whose horizontal axis is the store's range.
import { AXIS_WIDTH_PX, createPositionScale } from "./canvas.js";
import { createElement } from "./dom.js";
import { openNoteEditor } from "./notes-panel.js";

const MIN_DRAG_PX = 5;

/** Adds listeners to `canvas`, and returns a container with it and the drag selection.
 * @param {Store} store @param {HTMLElement} canvas @param {() => Int32Array} getColumns */
export function createInteractiveChart(store, canvas, getColumns) {
  const rangeSelection = createElement("div.range-selection", { hidden: "" });
  /** @type {{x: number, range: [number, number], isPan: boolean} | null} */
  let drag = null;
  const getPointerX = (/** @type {MouseEvent} */ event) =>
    Math.max(AXIS_WIDTH_PX, Math.min(canvas.clientWidth - 1, event.offsetX));
  const toPosition = (/** @type {number} */ x) => createPositionScale(store.range, canvas.clientWidth).toPosition(x);

  canvas.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    canvas.setPointerCapture(event.pointerId);
    drag = { x: getPointerX(event), range: store.range, isPan: event.shiftKey };
  });
  canvas.addEventListener("pointermove", (event) => {
    if (!drag) return;
    const movedPx = getPointerX(event) - drag.x;
    const [start, end] = drag.range;
    if (drag.isPan)
      store.setRange(start - (movedPx * (end - start)) / (canvas.clientWidth - AXIS_WIDTH_PX), end - start);
    rangeSelection.hidden = drag.isPan || Math.abs(movedPx) < MIN_DRAG_PX;
    Object.assign(rangeSelection.style, {
      left: `${Math.min(drag.x, drag.x + movedPx)}px`,
      width: `${Math.abs(movedPx)}px`,
    });
  });
  canvas.addEventListener("pointerup", (event) => {
    if (!drag) return;
    const [left, right] = [drag.x, getPointerX(event)].sort((a, b) => a - b);
    if (right - left < MIN_DRAG_PX) store.update({ cursor: getColumns()[Math.floor(left - AXIS_WIDTH_PX)] });
    else if (!drag.isPan) store.setRange(toPosition(left), toPosition(right) - toPosition(left));
  });
  canvas.addEventListener("lostpointercapture", () => {
    drag = null;
    rangeSelection.hidden = true;
  });
  // The wheel without a modifier scrolls the notebook. A pinch gesture arrives as a wheel event with ctrlKey.
  const onWheel = (/** @type {WheelEvent} */ event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    store.zoom(Math.exp(-Math.max(-60, Math.min(60, event.deltaY)) / 150), toPosition(getPointerX(event)));
  };
  canvas.addEventListener("wheel", onWheel, { passive: false });
  canvas.addEventListener("keydown", (event) => {
    const action = createKeyActions(store, event.shiftKey)[event.key.toLowerCase()];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    event.stopPropagation();
    action();
  });
  return createElement("div.chart", {}, canvas, rangeSelection);
}

/** @param {Store} store @param {boolean} isLargeMove @returns {Record<string, (() => void) | undefined>} */
function createKeyActions(store, isLargeMove) {
  const { position } = store.device.moments;
  const stepCursor = (/** @type {number} */ direction) => {
    const adjacentPosition = position[store.cursor + direction] ?? store.cursorPosition;
    const stride = isLargeMove ? (store.range[1] - store.range[0]) / 40 : 0;
    store.moveCursor(adjacentPosition + direction * stride);
  };
  return {
    arrowleft: () => stepCursor(-1),
    arrowright: () => stepCursor(1),
    home: () => store.moveCursor(position[0]),
    end: () => store.moveCursor(position[position.length - 1]),
    "+": () => store.zoom(2),
    "=": () => store.zoom(2),
    "-": () => store.zoom(0.5),
    0: () => store.update({ range: store.fullRange }),
    p: () => store.moveCursor(store.device.peak_position),
    f: () => store.moveCursor(store.device.failures.at(-1)?.position ?? store.cursorPosition),
    n: () => openNoteEditor(store),
    escape: () => store.update({ selection: "" }),
  };
}
