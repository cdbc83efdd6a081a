import assert from "node:assert/strict";
import { test } from "node:test";
import { findRow, interpolate } from "../../../gpumem_magic/viewer/columns.js";

test("findRow returns the last row that is at most the value", () => {
  assert.deepEqual(
    [0, 1, 3, 4, 99].map((value) => findRow([1, 3, 3, 7], value)),
    [-1, 0, 2, 2, 3],
  );
});

test("findRow returns -1 for an empty column", () => assert.equal(findRow([], 1), -1));

test("interpolate rounds and clamps", () => {
  assert.deepEqual(
    [-5, 1, 2, 3, 9].map((input) => interpolate([0, 3], [10, 20], input)),
    [10, 13, 17, 20, 20],
  );
});
