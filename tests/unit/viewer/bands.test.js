import assert from "node:assert/strict";
import { test } from "node:test";
import { computeStackedTops, DerivedState, sampleRows } from "../../../gpumem_magic/viewer/bands.js";
import { Store } from "../../../gpumem_magic/viewer/store.js";
import { createView } from "./fixtures.js";

globalThis.requestAnimationFrame = () => 0;
const { view, device, findEventRow } = await createView();
const createDerivedState = () => new DerivedState(new Store(view));
const getLabels = (derived) => derived.getBands().list.map(({ label }) => label);

test("sampleRows keeps the peak at any width", () => {
  for (const columnCount of [1, 2, 7, 500])
    assert.ok(sampleRows(device, [0, 310], columnCount).includes(findEventRow(11)));
});

test("expanding a layer replaces its band with its children", () => {
  const derived = createDerivedState();
  assert.deepEqual(getLabels(derived), ["model", "(no layer)"]);
  derived.store.setExpanded(1, true);
  assert.deepEqual(getLabels(derived), ["model.a", "model.b", "(no layer)"]);
});

test("a category with no allocations has no band", () => {
  const derived = createDerivedState();
  derived.store.update({ grouping: "category" });
  assert.deepEqual(getLabels(derived), ["parameters", "activations"]);
});

test("selecting a layer dims the other bands", () => {
  const derived = createDerivedState();
  derived.store.revealLayer("model.b");
  assert.deepEqual(derived.getDimmedBands(), [true, false, true]);
});

test("the top band reaches the allocated bytes of sampled events", () => {
  const rows = Int32Array.from([0, 5, 11, 25], findEventRow);
  const tops = computeStackedTops(device, createDerivedState().getBands(), rows);
  assert.deepEqual([...tops.at(-1).subarray(0, rows.length)], [100, 300, 0, 150]);
});
