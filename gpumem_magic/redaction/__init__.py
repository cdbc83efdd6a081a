"""Masks secrets, identities and home directories in every text that may be posted. See docs/redaction.md."""
