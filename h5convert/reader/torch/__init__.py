"""The parts of the reader that need torch."""
