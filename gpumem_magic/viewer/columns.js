// Binary search and interpolation in sorted columns.

/** A value that the recording does not have. */
export const UNKNOWN = -1;

/** The last row of a sorted column that is at most `value`, or -1.
 * @param {Float64Array} column @param {number} value */
export function findRow(column, value) {
  let [low, high] = [0, column.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (column[middle] <= value) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

/** Linear interpolation, clamped and rounded.
 * @param {Float64Array} inputs ascending @param {Float64Array} outputs @param {number} input */
export function interpolate(inputs, outputs, input) {
  const row = findRow(inputs, input);
  if (row < 0 || row === inputs.length - 1) return outputs[Math.max(0, row)];
  const slope = (outputs[row + 1] - outputs[row]) / (inputs[row + 1] - inputs[row]);
  return Math.round(outputs[row] + slope * (input - inputs[row]));
}
