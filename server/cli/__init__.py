"""The `inde` command."""
