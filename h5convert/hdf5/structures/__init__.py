"""One module for each structure: how the scan finds it, and how its values are read. `model.structures` has the types."""
