"""An opened output, by stored row: its fields, tables and side arrays."""
