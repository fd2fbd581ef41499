"""A run's journal: writing it, reading it, and the report that is made from it."""
