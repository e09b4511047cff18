"""How the scan finds each structure, and how its values are read. `model.structures` has the types."""
