"""Reads values back from rendered charts."""

import numpy as np

from gpumem_magic.report.axes import TimeAxis


def get_step_position(profile, step):
    """Return the middle of the step on the horizontal axis."""
    steps = profile.device.steps
    return TimeAxis(profile).get_position([steps.start_event[step - 1], steps.end_event[step - 1]]).mean()


def get_plotted_bytes(plot, label, profile, step):
    """Return the top edge of the matplotlib area with this label, in the middle of the step."""
    (area,) = [collection for collection in plot.collections if collection.get_label() == label]
    x, y = np.concatenate([path.vertices for path in area.get_paths()]).T
    position = get_step_position(profile, step) + 0.25  # between vertices, which are at integers
    is_crossing = (np.minimum(x[:-1], x[1:]) < position) & (position < np.maximum(x[:-1], x[1:]))
    return y[:-1][is_crossing].max()
