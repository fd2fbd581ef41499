"""What is built on the manager's public API."""
