"""One module for each command. Each returns a result, and prints nothing."""
