"""`--transform` and `--shuffle`, in two passes.

The first reads the sources once, a *lot* of consecutive samples at a time, and leaves each lot in a scratch file, its
*spill*. The second gathers the output's shards from the spills. Only the second decides stored bytes, so those depend
on neither jobs nor memory.
"""
