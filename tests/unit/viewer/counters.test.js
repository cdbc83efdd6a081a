import assert from "node:assert/strict";
import { test } from "node:test";
import { describeDetail, describeTotals } from "../../../gpumem_magic/viewer/counters.js";
import { createView } from "./fixtures.js";

const { device, findEventRow } = await createView();

test("describeDetail distinguishes the kinds of row", () => {
  assert.deepEqual(
    [5, 11, 6, 2].map((event) => describeDetail(device, findEventRow(event))),
    ["", "counters only", "counters for part of the step", "no data"],
  );
});

test("describeTotals gives only the values that are known", () => {
  const describeEvent = (event) => describeTotals(device, findEventRow(event));
  assert.deepEqual(describeEvent(5), ["300 B", " allocated, 1000 B reserved"]);
  assert.deepEqual(describeEvent(11), ["100 B", " allocated at step end", "peak 500 B, reserved 1000 B"]);
  assert.deepEqual(describeEvent(2), ["memory unknown", ""]);
});
