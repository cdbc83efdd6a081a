import assert from "node:assert/strict";
import { test } from "node:test";
import { UNKNOWN } from "../../../gpumem_magic/viewer/columns.js";
import { decodeView } from "../../../gpumem_magic/viewer/decode.js";
import { createEncodedDevice, createView, encodeView } from "./fixtures.js";

test("step counters are decoded", async () => {
  const { steps } = (await createView()).device;
  assert.deepEqual([...steps.start_event], [1, 11, 21]);
  assert.deepEqual([...steps.peak_event], [5, 15, 25]);
  assert.deepEqual([...steps.peak_bytes], [300, 500, 150]);
});

test("an interval row fills each gap between sampled events", async () => {
  const { moments } = (await createView()).device;
  assert.deepEqual([...moments.event], [0, 1, 2, 5, 6, 10, 11, 21, 22, 25, 26, 30]);
});

test("an interval has a peak only if it contains the step's peak", async () => {
  const { device, findEventRow } = await createView();
  assert.equal(device.moments.peak_bytes[findEventRow(11)], 500);
  assert.equal(device.moments.peak_bytes[findEventRow(2)], UNKNOWN);
});

test("a reference to another device's list is resolved", async () => {
  const second = createEncodedDevice();
  second.allocations.size_bytes = { as_device: 0 };
  const { devices } = await decodeView(encodeView([createEncodedDevice(), second]));
  assert.deepEqual([...devices[1].allocations.size_bytes], [100, 200, 50]);
});

test("a layer tree with a cycle is rejected", async () => {
  const device = createEncodedDevice();
  device.trees[0].parent = [-1, 2, 1, 1];
  await assert.rejects(decodeView(encodeView([device])), /cycle/);
});

test("corrupt data is rejected", () => assert.rejects(decodeView(`AAAA${encodeView()}`)));
