"""Renders an analysis as JSON, text, Markdown, HTML, images and widgets."""
