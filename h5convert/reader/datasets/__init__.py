"""ShardDataset, and the datasets that are built on it."""
