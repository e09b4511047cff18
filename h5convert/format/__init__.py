"""The on-disk contract between writer and reader. docs/format.md specifies it."""
