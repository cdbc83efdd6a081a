"""The `gpumem-magic` command line."""
