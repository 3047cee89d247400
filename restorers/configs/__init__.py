"""The shipped recipes, and how a config is read and checked."""
