"""The trainer: its step, its batches and the folder that a run lives in."""
