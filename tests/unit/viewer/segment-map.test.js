import assert from "node:assert/strict";
import { test } from "node:test";
import { computeSegmentLayout } from "../../../gpumem_magic/viewer/segment-map.js";
import { createView } from "./fixtures.js";

const { device, findEventRow } = await createView();

test("free blocks fill the gaps between allocations", () => {
  const [{ blocks, freeBytes }] = computeSegmentLayout(device, findEventRow(5));
  assert.deepEqual(
    blocks.map(({ size, allocation }) => [size, allocation]),
    [
      [100, 0],
      [300, -1],
      [200, 1],
      [400, -1],
    ],
  );
  assert.equal(freeBytes, 700);
});

test("a freed block stays occupied until it is reusable", () => {
  assert.equal(computeSegmentLayout(device, findEventRow(30))[0].freeBytes, 850);
});
