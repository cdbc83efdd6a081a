// Canvas primitives and scales that the charts share.

/** Width of the labels of a chart's vertical axis. */
export const AXIS_WIDTH_PX = 64;
const HATCH_SPACING_PX = 8;

/** Clears the canvas and resizes it to its on-screen size.
 * @param {HTMLElement} element @returns {Surface | null} */
export function prepareSurface(element, axisWidthPx = AXIS_WIDTH_PX) {
  const canvas = /** @type {HTMLCanvasElement} */ (element);
  const { clientWidth: width, clientHeight: height } = canvas;
  const context = canvas.getContext("2d");
  if (!context || width <= axisWidthPx + 1 || !height) return null;
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  context.scale(canvas.width / width, canvas.height / height);
  const style = getComputedStyle(canvas);
  context.font = `11px ${style.fontFamily}`;
  context.textBaseline = "middle";
  return { context, width, height, textColor: style.color };
}

/** @param {Surface} surface @param {string} color @param {number} opacity @param {number[]} rectangle x, y, width and height */
export function fillRectangle({ context }, color, opacity, [x, y, width, height]) {
  context.globalAlpha = opacity;
  context.fillStyle = color;
  context.fillRect(x, y, width, height);
  context.globalAlpha = 1;
}

/** @param {Surface} surface @param {string} text @param {number} x @param {number} y
 * @param {{align?: CanvasTextAlign, color?: string, opacity?: number}} [options] */
export function drawText(
  { context, textColor },
  text,
  x,
  y,
  { align = "left", color = textColor, opacity = 0.75 } = {},
) {
  context.globalAlpha = opacity;
  context.fillStyle = color;
  context.textAlign = align;
  context.fillText(text, x, y);
  context.globalAlpha = 1;
}

/** Adds a step line through the pixel columns to the current path.
 * @param {Surface} surface @param {number} columnCount @param {(column: number) => number} getY */
export function addStepLine({ context }, columnCount, getY, isReversed = false) {
  let lastY = getY(isReversed ? columnCount - 1 : 0);
  context.lineTo(AXIS_WIDTH_PX + (isReversed ? columnCount : 0), lastY);
  for (let offset = 1; offset < columnCount; offset++) {
    const y = getY(isReversed ? columnCount - 1 - offset : offset);
    if (y === lastY) continue;
    const x = AXIS_WIDTH_PX + (isReversed ? columnCount - offset : offset);
    context.lineTo(x, lastY);
    context.lineTo(x, y);
    lastY = y;
  }
  context.lineTo(AXIS_WIDTH_PX + (isReversed ? 0 : columnCount), lastY);
}

/** @param {Surface} surface @param {string} color @param {number} opacity @param {number} columnCount
 * @param {(column: number) => number} getTopY @param {(column: number) => number} getBottomY */
export function fillBetween(surface, color, opacity, columnCount, getTopY, getBottomY) {
  const { context } = surface;
  context.beginPath();
  addStepLine(surface, columnCount, getTopY);
  addStepLine(surface, columnCount, getBottomY, true);
  context.globalAlpha = opacity;
  context.fillStyle = color;
  context.fill();
  context.globalAlpha = 1;
}

/** Hatching marks an unknown value. @param {Surface} surface @param {Path2D} area */
export function fillHatch({ context, textColor, width, height }, area) {
  context.save();
  context.clip(area);
  context.beginPath();
  for (let x = 0; x < width + height; x += HATCH_SPACING_PX) {
    context.moveTo(x, 0);
    context.lineTo(x - height, height);
  }
  context.globalAlpha = 0.2;
  context.strokeStyle = textColor;
  context.stroke();
  context.restore();
}

/** Rounds to device pixels, so that no gaps appear between bands.
 * @param {number} topBytes @param {number} topPx @param {number} bottomPx */
export function createByteScale(topBytes, topPx, bottomPx) {
  const ratio = devicePixelRatio;
  return (/** @type {number} */ bytes) =>
    Math.round((bottomPx - Math.min(1, bytes / topBytes) * (bottomPx - topPx)) * ratio) / ratio;
}

/** @param {Surface} surface @param {[number, string][]} ticks @param {(bytes: number) => number} toY */
export function drawByteAxis(surface, ticks, toY) {
  for (const [bytes, label] of ticks) {
    fillRectangle(surface, surface.textColor, 0.1, [AXIS_WIDTH_PX, toY(bytes), surface.width - AXIS_WIDTH_PX, 1]);
    drawText(surface, label, AXIS_WIDTH_PX - 6, Math.max(6, toY(bytes)), { align: "right" });
  }
}

/** @param {[number, number]} range @param {number} width of the canvas */
export function createPositionScale([start, end], width) {
  const pxPerPosition = (width - AXIS_WIDTH_PX) / (end - start);
  return {
    toX: (/** @type {number} */ position) => AXIS_WIDTH_PX + (position - start) * pxPerPosition,
    toPosition: (/** @type {number} */ x) => start + (x - AXIS_WIDTH_PX) / pxPerPosition,
  };
}

/** The smallest of 1, 2, 5, 10, 20, … that spaces labels at least `labelPx` apart.
 * @param {number} pitchPx @param {number} labelPx */
export function computeLabelStride(pitchPx, labelPx) {
  const power = 10 ** Math.max(0, Math.floor(Math.log10(labelPx / pitchPx)));
  return [1, 2, 5].map((factor) => factor * power).find((stride) => stride * pitchPx >= labelPx) ?? 10 * power;
}
