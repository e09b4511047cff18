"""The words that all stages share: options, their syntax, and what a scan finds."""
