"""Runs in each process that a test starts. Garbage collections slow the import of torch."""

import gc

gc.set_threshold(100_000)
