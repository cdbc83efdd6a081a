import assert from "node:assert/strict";
import { test } from "node:test";
import { UNKNOWN } from "../../../gpumem_magic/viewer/columns.js";
import { formatByteRange, formatBytes } from "../../../gpumem_magic/viewer/format.js";

test("formatBytes uses binary units", () => {
  assert.deepEqual([0, 1023, 1536, 2 ** 20, 2.5 * 2 ** 30].map(formatBytes), [
    "0 B",
    "1023 B",
    "1.5 KiB",
    "1.0 MiB",
    "2.50 GiB",
  ]);
});

test("formatByteRange never shows an unknown bound as a number", () => {
  assert.equal(formatByteRange(UNKNOWN, UNKNOWN), "unknown");
  assert.equal(formatByteRange(UNKNOWN, 5), "at most 5 B");
});

test("formatByteRange merges bounds that format identically", () => {
  assert.equal(formatByteRange(2 ** 20, 2 ** 20 + 1), "1.0 MiB");
  assert.equal(formatByteRange(1, 2), "1 B to 2 B");
});
