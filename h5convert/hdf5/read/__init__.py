"""From the nodes that a scan found to blocks of values."""
