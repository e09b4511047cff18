"""Where the reader meets torch."""
