import assert from "node:assert/strict";
import { test } from "node:test";
import {
  AXIS_WIDTH_PX,
  computeLabelStride,
  createByteScale,
  createPositionScale,
} from "../../../gpumem_magic/viewer/canvas.js";

test("computeLabelStride returns 1, 2 or 5 times a power of ten", () => {
  assert.deepEqual(
    [100, 30, 11, 6, 0.3].map((pitchPx) => computeLabelStride(pitchPx, 50)),
    [1, 2, 5, 10, 200],
  );
});

test("the position scale is invertible", () => {
  const { toX, toPosition } = createPositionScale([100, 200], AXIS_WIDTH_PX + 400);
  assert.equal(toX(125), AXIS_WIDTH_PX + 100);
  assert.equal(toPosition(toX(125)), 125);
});

test("the byte scale clamps and rounds to device pixels", () => {
  globalThis.devicePixelRatio = 2;
  assert.deepEqual([0, 1, 3, Infinity].map(createByteScale(3, 10, 110)), [110, 76.5, 10, 10]);
});
