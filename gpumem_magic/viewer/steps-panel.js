// A bar chart of each step's peak and of the memory allocated at its end.
import {
  AXIS_WIDTH_PX,
  computeLabelStride,
  createByteScale,
  drawByteAxis,
  drawText,
  fillHatch,
  fillRectangle,
  prepareSurface,
} from "./canvas.js";
import { UNKNOWN } from "./columns.js";
import { createElement, createSwatch, replaceChildrenKeepingFocus } from "./dom.js";
import { formatByteRange } from "./format.js";
import { listenForStepKeys, moveBySteps } from "./step-navigation.js";

const MAX_STEP_WIDTH_PX = 70;
const STEP_END_COLOR = "#4477aa";
const PEAK_COLOR = "#ee7733";

/** @param {DerivedState} derived @param {() => boolean} isVisible @param {Tooltip} tooltip */
export function createStepsPanel({ store }, isVisible, tooltip) {
  const canvas = createElement("canvas.steps", {
    tabindex: 0,
    role: "img",
    "aria-label": "Memory per step; arrow keys select a step, and Enter zooms to it",
  });
  const details = createElement("div.details");
  const getStepCount = () => store.device.steps.start.length;
  const getPitchPx = () => Math.min(MAX_STEP_WIDTH_PX, (canvas.clientWidth - AXIS_WIDTH_PX) / getStepCount());
  /** The highest of the steps in the pixel under the pointer, or -1. @param {number} x */
  const findStepAtX = (x) => {
    const [first, end] = [0, 1].map((offset) => Math.floor((Math.floor(x) - AXIS_WIDTH_PX + offset) / getPitchPx()));
    if (first < 0 || first >= getStepCount()) return -1;
    return findHighestStep(store.device.steps, first, end);
  };
  store.watch(
    () => [isVisible(), store.device, store.cursorStep, store.layoutVersion],
    () => {
      const surface = isVisible() && prepareSurface(canvas);
      if (!surface) return;
      const step = store.cursorStep;
      drawSteps(surface, store.device, getPitchPx(), step);
      const emptyMessage = getStepCount() ? "The cursor is not in a step." : "No steps: no model or optimizer ran.";
      replaceChildrenKeepingFocus(
        details,
        ...(step < 0 ? [createElement("p.muted", {}, emptyMessage)] : describeStep(store.device, step)),
      );
    },
  );
  tooltip.attachTo(canvas, (x) => (findStepAtX(x) < 0 ? null : describeStep(store.device, findStepAtX(x))));
  canvas.addEventListener("click", ({ offsetX }) => findStepAtX(offsetX) < 0 || store.selectStep(findStepAtX(offsetX)));
  canvas.addEventListener("dblclick", () => store.zoomToStep());
  listenForStepKeys(store, canvas, {
    arrowleft: (isLargeMove) => moveBySteps(store, -1, isLargeMove),
    arrowright: (isLargeMove) => moveBySteps(store, 1, isLargeMove),
    home: () => store.selectStep(0),
    end: () => store.selectStep(getStepCount() - 1),
    enter: () => store.zoomToStep(),
  });
  return createElement("div.with-sidebar", {}, canvas, details);
}

/** @param {Device} device @param {number} step */
function describeStep({ steps, input_shapes }, step) {
  /** @param {string} color @param {string} label @param {Float64Array} minColumn @param {Float64Array} maxColumn */
  const createRow = (color, label, minColumn, maxColumn) =>
    createElement(
      "div.row",
      {},
      createSwatch(color),
      createElement("span.truncate", {}, label),
      createElement("span.size", {}, formatByteRange(minColumn[step], maxColumn[step])),
    );
  const shapes = input_shapes[steps.input_shapes[step]] ?? "unknown";
  const isRange = steps.min_end_bytes[step] !== steps.max_end_bytes[step];
  return [
    createElement("div.row", {}, createElement("b", {}, `Step ${step + 1} of ${steps.start.length}`)),
    createRow("", "reserved", steps.min_reserved_bytes, steps.max_reserved_bytes),
    createRow(PEAK_COLOR, "peak", steps.peak_bytes, steps.peak_bytes),
    createRow(STEP_END_COLOR, "at step end", steps.min_end_bytes, steps.max_end_bytes),
    createElement("p.muted", {}, shapes && `Inputs: ${shapes}`),
    createElement("p.muted", {}, isRange && "To limit its size, this output has one range for several adjacent steps."),
  ];
}

/** The highest step in [`first`, `end`), or `first` if that range is empty.
 * @param {Device["steps"]} steps @param {number} first @param {number} end */
function findHighestStep({ peak_bytes, max_end_bytes }, first, end) {
  const getTopBytes = (/** @type {number} */ step) => Math.max(peak_bytes[step], max_end_bytes[step]);
  let highest = first;
  for (let step = first + 1; step < end; step++) if (getTopBytes(step) > getTopBytes(highest)) highest = step;
  return highest;
}

/** Steps narrower than a pixel share a bar, which shows the highest.
 * @param {Surface} surface @param {Device} device @param {number} pitchPx @param {number} cursorStep */
function drawSteps(surface, { steps, top_bytes, byte_ticks }, pitchPx, cursorStep) {
  const toY = createByteScale(top_bytes, 6, surface.height - 20);
  const stepCount = steps.start.length;
  const widthPx = pitchPx > 4 ? 0.8 * pitchPx : Math.max(1, pitchPx);
  const barPitchPx = Math.max(1, pitchPx);
  const stepsPerBar = barPitchPx / pitchPx;
  const getBarX = (/** @type {number} */ bar) => AXIS_WIDTH_PX + bar * barPitchPx + (barPitchPx - widthPx) / 2;
  const unknownArea = new Path2D();
  drawByteAxis(surface, byte_ticks, toY);
  for (let bar = 0; bar * stepsPerBar < stepCount; bar++) {
    const step = findHighestStep(steps, Math.floor(bar * stepsPerBar), Math.floor((bar + 1) * stepsPerBar));
    const barLeft = Math.round(getBarX(bar));
    const barRight = Math.round(pitchPx > 4 ? getBarX(bar) + widthPx : getBarX(bar + 1));
    let bottomY = toY(0);
    /** @param {string} color @param {number} opacity @param {number} bytes */
    const stackUpTo = (color, opacity, bytes) => {
      if (bytes === UNKNOWN || toY(bytes) >= bottomY) return;
      fillRectangle(surface, color, opacity, [barLeft, toY(bytes), barRight - barLeft, bottomY - toY(bytes)]);
      bottomY = toY(bytes);
    };
    stackUpTo(STEP_END_COLOR, 1, steps.min_end_bytes[step]);
    stackUpTo(STEP_END_COLOR, 0.5, steps.max_end_bytes[step]);
    if (steps.peak_bytes[step] === UNKNOWN)
      unknownArea.rect(barLeft, toY(top_bytes), barRight - barLeft, bottomY - toY(top_bytes));
    stackUpTo(PEAK_COLOR, 1, steps.peak_bytes[step]);
    stackUpTo(surface.textColor, 0.1, steps.max_reserved_bytes[step]);
  }
  fillHatch(surface, unknownArea);
  if (cursorStep >= 0)
    fillRectangle(surface, surface.textColor, 1, [
      getBarX(Math.floor(cursorStep / stepsPerBar)) - 1,
      toY(0) + 1,
      widthPx + 2,
      3,
    ]);
  const stride = computeLabelStride(pitchPx, Math.max(44, 9 * String(stepCount).length));
  for (let number = stride; number <= stepCount; number += stride) {
    const x = AXIS_WIDTH_PX + (number - 0.5) * pitchPx;
    if (x < surface.width - 14) drawText(surface, String(number), x, surface.height - 8, { align: "center" });
  }
}
