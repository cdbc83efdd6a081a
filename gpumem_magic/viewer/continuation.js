// The simulated rest of a failed step, to the right of the timeline and on its byte scale.
import { createByteScale, drawText, fillHatch, fillRectangle, prepareSurface } from "./canvas.js";
import { createElement } from "./dom.js";
import { formatBytes } from "./format.js";
import { PLOT_TOP_PX, RULER_PX } from "./timeline.js";

/** @param {Store} store @param {Tooltip} tooltip */
export function createContinuation(store, tooltip) {
  const canvas = createElement("canvas.continuation", { role: "img" });
  store.watch(
    () => [store.device, store.layoutVersion],
    () => {
      const { continuation } = store.device;
      canvas.hidden = !continuation;
      if (!continuation) return;
      canvas.setAttribute("aria-label", `The rest of the failed step: ${continuation.label}`);
      const surface = prepareSurface(canvas, 0);
      if (surface) drawContinuation(surface, store, continuation);
    },
  );
  tooltip.attachTo(canvas, (x) => {
    if (!store.device.continuation) return null;
    const { allocated_bytes, phase } = store.device.continuation;
    const column = Math.max(0, Math.min(phase.length - 1, Math.floor((x / canvas.clientWidth) * phase.length)));
    const location = phase[column] ? `simulated · ${store.view.phases[phase[column]].label}` : "simulated";
    return [location, `${formatBytes(allocated_bytes[column])} allocated`];
  });
  return canvas;
}

/** @param {Surface} surface @param {Store} store @param {Continuation} continuation */
function drawContinuation(surface, { device, view }, { allocated_bytes, phase, label, colour: color }) {
  const { context, width, height, textColor } = surface;
  const toY = createByteScale(device.top_bytes, PLOT_TOP_PX, height - RULER_PX);
  const columnPx = width / phase.length;
  for (const [bytes] of device.byte_ticks) fillRectangle(surface, textColor, 0.1, [0, toY(bytes), width, 1]);

  const outline = new Path2D();
  for (const [column, bytes] of allocated_bytes.entries()) outline.lineTo((column + 0.5) * columnPx, toY(bytes));
  const area = new Path2D(outline);
  area.lineTo(width, toY(0));
  area.lineTo(0, toY(0));
  area.lineTo(0, toY(allocated_bytes[0]));
  context.fillStyle = `${color}33`;
  context.fill(area);
  fillHatch({ ...surface, textColor: color }, area);
  context.setLineDash([4, 2]);
  context.strokeStyle = color;
  context.lineWidth = 1.5;
  context.stroke(outline);

  if (device.ceiling && device.ceiling.size_bytes <= device.top_bytes) {
    const limitY = toY(device.ceiling.size_bytes) - 1;
    for (let x = 0; x < width; x += 8) fillRectangle(surface, view.failure_colour, 1, [x, limitY, 5, 1]);
  }
  for (let first = 0, end = 1; first < phase.length; first = end++) {
    while (phase[end] === phase[first]) end++;
    const { label: phaseLabel, colour: phaseColor } = view.phases[phase[first]];
    const [left, phasePx] = [first * columnPx, (end - first) * columnPx];
    fillRectangle(surface, phaseColor, 0.4, [left, toY(0) + 3, phasePx, 13]);
    if (phase[first] && context.measureText(phaseLabel).width + 4 < phasePx)
      drawText(surface, phaseLabel, left + phasePx / 2, toY(0) + 10, { align: "center", opacity: 0.9 });
  }
  fillRectangle(surface, textColor, 0.25, [0, PLOT_TOP_PX, 1, height]);
  drawText(surface, "simulated", 4, toY(0) + 26);

  const peakBytes = Math.max(...allocated_bytes);
  const text = context.measureText(label).width + 4 < width ? label : `peak ${formatBytes(peakBytes)}`;
  const halfWidth = context.measureText(text).width / 2 + 2;
  const x = Math.max(halfWidth, Math.min(width - halfWidth, allocated_bytes.indexOf(peakBytes) * columnPx));
  drawText(surface, text, x, Math.max(6, toY(peakBytes) - 8), { align: "center", opacity: 1 });
}
