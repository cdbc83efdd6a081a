"""A separate module, so that matplotlib is imported only when a figure is requested."""

import io

from matplotlib.figure import Figure


class InlineFigure(Figure):
    """Displays in a notebook without pyplot, which a plain Figure requires."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()
