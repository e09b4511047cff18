"""From the sources to shards: one pipeline for plain conversions, `--transform`, `--shuffle` and `verify --source`.

A `Source` has the schema of an output and the keys of its shards, and cuts the work into feeds. A `Feed` goes to a
worker, and yields batches of rows there. A transform and a shuffle each wrap a feed, and are one. A worker does one of
three things with a feed: it writes shards, it writes a spill, or it compares with the shards that exist.
"""
