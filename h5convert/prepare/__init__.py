"""`--transform` and `--shuffle`, in two passes.

The first reads the sources once, a range of consecutive samples at a time, and leaves each range in a scratch file,
its *spill*. The second feeds the shard writer from the spills. Only the second decides stored bytes, so those depend
on neither jobs nor memory.
"""
