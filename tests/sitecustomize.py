"""Runs in each process that a test starts. Garbage collections are a third of importing torch and of exiting."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
