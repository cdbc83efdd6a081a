import assert from "node:assert/strict";
import { test } from "node:test";
import { shortenLayerPath } from "../../../gpumem_magic/viewer/legend.js";

test("shortenLayerPath keeps at least three components", () => {
  assert.equal(shortenLayerPath("a.b.c.d.e", []), "c.d.e");
  assert.equal(shortenLayerPath("a.b", []), "a.b");
});

test("shortenLayerPath keeps enough components to be unique", () => {
  assert.equal(shortenLayerPath("a.b.c.d.e", [{ label: "a.x.c.d.e" }]), "b.c.d.e");
});
