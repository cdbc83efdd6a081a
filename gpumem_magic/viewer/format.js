// Formats byte sizes in the same way as Python does.
import { UNKNOWN } from "./columns.js";

/** @param {number} sizeBytes */
export function formatBytes(sizeBytes) {
  if (sizeBytes >= 2 ** 30) return `${(sizeBytes / 2 ** 30).toFixed(2)} GiB`;
  if (sizeBytes >= 2 ** 20) return `${(sizeBytes / 2 ** 20).toFixed(1)} MiB`;
  return sizeBytes >= 1024 ? `${(sizeBytes / 1024).toFixed(1)} KiB` : `${sizeBytes} B`;
}

/** @param {number} minBytes @param {number} maxBytes */
export function formatByteRange(minBytes, maxBytes) {
  if (maxBytes === UNKNOWN) return "unknown";
  if (minBytes === UNKNOWN) return `at most ${formatBytes(maxBytes)}`;
  const [low, high] = [formatBytes(minBytes), formatBytes(maxBytes)];
  return low === high ? high : `${low} to ${high}`;
}
