"""Writers of files for other people and tools: issue bundles, sanitized notebooks, snapshots and recordings."""
