"""Region features from a detector, a grid or imported files, and their HDF5 store."""
