"""From shard files to rows. `columns` reads a column by its parts, and `chunk_reader` reads each of those."""
