"""Image files, named datasets of them, and the degradations that make training pairs."""
