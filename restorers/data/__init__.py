"""Image files, named sets of them, and the degradations that make training pairs."""
