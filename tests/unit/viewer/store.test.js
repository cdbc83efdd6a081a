import assert from "node:assert/strict";
import { test } from "node:test";
import { memoize, Store } from "../../../gpumem_magic/viewer/store.js";
import { createView } from "./fixtures.js";

globalThis.requestAnimationFrame = () => 0;
const { view } = await createView();

test("setRange clamps to the run and to the minimum length", () => {
  const store = new Store(view);
  store.setRange(305, 1);
  assert.deepEqual(store.range, [280, 310]);
  store.setRange(-50, 1000);
  assert.deepEqual(store.range, [0, 310]);
});

test("zoom keeps the anchor position fixed", () => {
  const store = new Store(view);
  store.zoom(2, 62);
  assert.deepEqual(store.range, [31, 186]);
});

test("moveCursor pans to keep the cursor visible", () => {
  const store = new Store(view);
  store.setRange(0, 40);
  store.moveCursor(250);
  assert.deepEqual(store.range, [235, 275]);
});

test("selectStep clamps the index and moves to the peak", () => {
  const store = new Store(view);
  store.selectStep(99);
  assert.deepEqual([store.cursorStep, store.cursorEvent], [2, 25]);
});

test("a watcher runs only when its inputs change", () => {
  const [store, drawnTabs] = [new Store(view), []];
  store.watch(
    () => [store.tab],
    () => drawnTabs.push(store.tab),
  );
  for (const changes of [{}, { selection: "model" }, { tab: "Steps" }]) {
    store.update(changes);
    store.runWatchers();
  }
  assert.deepEqual(drawnTabs, ["Layers", "Steps"]);
});

test("memoize recomputes only when an input changes", () => {
  let input = 1;
  const getValue = memoize(
    () => [input],
    () => ({ input }),
  );
  assert.equal(getValue(), getValue());
  input = 2;
  assert.deepEqual(getValue(), { input: 2 });
});
