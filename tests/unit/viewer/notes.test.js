import assert from "node:assert/strict";
import { test } from "node:test";
import { carryOverNotes, mergeNotes, parseNotes } from "../../../gpumem_magic/viewer/notes.js";

const createNote = (fields) => parseNotes(JSON.stringify({ id: "a", text: "text", ...fields }))[0];

test("parseNotes coerces fields of the wrong type", () => {
  assert.deepEqual(parseNotes('[{"id": 1, "revision": "x", "text": 2, "event": "3", "extra": 4}]'), [
    { id: "1", revision: 1, text: "2", place: "", device: "", event: null, layer: "", order: 0 },
  ]);
});

test("parseNotes accepts a missing attribute", () => assert.deepEqual(parseNotes(undefined), []));

test("mergeNotes keeps the highest revision, sorted by order", () => {
  const [edited, other] = [createNote({ revision: 2, order: 2 }), createNote({ id: "b", order: 1 })];
  assert.deepEqual(mergeNotes([edited], [createNote({ order: 2 }), other]), [other, edited]);
});

test("carryOverNotes removes the anchor and is idempotent", () => {
  const carried = carryOverNotes([createNote({ place: "step 1", event: 7 })]);
  assert.deepEqual([carried[0].place, carried[0].event], ["earlier run · step 1", null]);
  assert.deepEqual(carryOverNotes(carried), carried);
});

test("a new note deletes a carried-over note with the same text", () => {
  const merged = mergeNotes(carryOverNotes([createNote()]), [createNote({ id: "b" })]);
  assert.deepEqual(
    merged.map(({ id, text }) => [id, text]),
    [
      ["b", "text"],
      ["a", ""],
    ],
  );
});
