// Decodes the compressed view that Python embeds in an output.
import { addIntervals } from "./intervals.js";

const MAX_VIEW_BYTES = 2 ** 27;

/** @param {string} encodedView @returns {Promise<View>} */
export async function decodeView(encodedView) {
  const deflated = Uint8Array.from(atob(encodedView), (character) => character.charCodeAt(0));
  let sizeBytes = 0;
  const sizeLimit = new TransformStream({
    transform(chunk, controller) {
      sizeBytes += chunk.length;
      if (sizeBytes > MAX_VIEW_BYTES) throw new Error(`The decompressed view exceeds ${MAX_VIEW_BYTES} bytes.`);
      controller.enqueue(chunk);
    },
  });
  const stream = new Blob([deflated]).stream().pipeThrough(new DecompressionStream("deflate")).pipeThrough(sizeLimit);
  const view = await new Response(stream).json();
  for (const device of view.devices) resolveDeviceReferences(device, view.devices);
  for (const device of view.devices) {
    for (const { parent } of /** @type {Device} */ (device).trees)
      if (!parent.every((parentNode, node) => parentNode < node)) throw new Error("The layer tree has a cycle.");
    for (const table of ["steps", "partial_intervals", "phases", "moments", "allocations", "segments"]) {
      for (const [name, deltas] of Object.entries(device[table] ?? {})) {
        const column = Float64Array.from(deltas);
        for (let row = 1; row < column.length; row++) column[row] += column[row - 1];
        device[table][name] = column;
      }
    }
    addIntervals(device);
  }
  return view;
}

/** Replaces each `{as_device: index}` with that device's list: a list that devices share is sent once.
 * @param {any} object @param {any[]} objectByDevice the object at the same path in each device */
function resolveDeviceReferences(object, objectByDevice) {
  for (const [key, value] of Object.entries(object)) {
    if (value?.constructor !== Object || key === "__proto__") continue;
    const valueByDevice = objectByDevice.map((deviceObject) => deviceObject?.[key]);
    if ("as_device" in value) object[key] = valueByDevice[value.as_device];
    else resolveDeviceReferences(value, valueByDevice);
  }
}
