"""`restorers.restore`: photos of any size and kind, through a model and back to files."""
