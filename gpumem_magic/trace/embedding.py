"""The names under which a report embeds its trace and notes in a notebook output or an HTML page."""

MIME_TYPE = "application/vnd.gpumem+json"
RECORDING_ATTRIBUTE = "data-gpumem-recording"
NOTES_ATTRIBUTE = "data-gpumem-notes"
