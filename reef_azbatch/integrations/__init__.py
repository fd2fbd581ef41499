"""Frameworks on Azure Batch, one package each, written against the public API. Each needs its extra."""
