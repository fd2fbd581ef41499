"""Carries out the state machine's effects on Batch: the job, its tasks and its pool."""
