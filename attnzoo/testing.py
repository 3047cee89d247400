"""The contract of a block, as a test."""
