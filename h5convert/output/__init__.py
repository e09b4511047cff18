"""An output folder: what it was built from, its staged shards, and the commit."""
