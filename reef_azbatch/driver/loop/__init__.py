"""The job's event loop, and the ways in which other threads reach it and wait for it."""
