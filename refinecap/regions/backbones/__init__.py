"""Grid features from an image backbone."""
