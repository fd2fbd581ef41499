"""The Batch service: its REST API, and how it runs pools, jobs and tasks."""
