"""Readers for every supported input format. They import no framework. See docs/other-files.md."""
