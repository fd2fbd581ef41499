"""The link to the shims: their server, the gateway, and forwarded ports."""
