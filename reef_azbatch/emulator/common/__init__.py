"""What the Batch and Blob services share: HTTP, errors, signing in, and injected faults."""
