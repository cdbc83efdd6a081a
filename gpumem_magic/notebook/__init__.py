"""The IPython extension: magics, completion and the live view."""
