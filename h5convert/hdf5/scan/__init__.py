"""From a source and a selection to roots and nodes."""
