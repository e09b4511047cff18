"""From columns to samples, and from samples to batches, in numpy alone."""
