"""Does the work on processes or a cluster: scans, tasks and statistics. Never prints."""
