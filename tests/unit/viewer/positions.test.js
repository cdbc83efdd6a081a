import assert from "node:assert/strict";
import { test } from "node:test";
import {
  describePosition,
  findEventPosition,
  findLiveRows,
  findStep,
  getRowCenter,
} from "../../../gpumem_magic/viewer/positions.js";
import { createView } from "./fixtures.js";

const { view, device } = await createView();

test("findStep returns -1 outside the steps", () => {
  assert.deepEqual(
    [0, 10, 109, 110, 309, 310].map((position) => findStep(device, position)),
    [-1, 0, 0, 1, 2, -1],
  );
});

test("findEventPosition returns the start of the containing row", () => {
  assert.deepEqual(
    [-1, 5, 15].map((event) => findEventPosition(device, event)),
    [0, 50, 110],
  );
});

test("findLiveRows includes the start row and excludes the end row", () => {
  assert.deepEqual(findLiveRows([0, 1, 2, 3], [2, 9, 9, 9], 2), [1, 2]);
});

test("getRowCenter keeps a position inside a row", () => {
  assert.deepEqual(
    [110, 120, 300].map((position) => getRowCenter(device, position)),
    [160, 120, 305],
  );
});

test("describePosition names the phase only for sampled events", () => {
  assert.deepEqual(
    [0, 50, 110].map((position) => describePosition(view, device, position)),
    ["start", "step 1 · forward", "step 2"],
  );
});
