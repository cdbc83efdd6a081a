"""The framework-independent data model and its serialization."""
