"""Projects a failed step, and searches for changes that make it fit. It calls a backend's simulator."""
