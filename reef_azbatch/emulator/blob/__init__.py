"""The Blob service."""
