"""Import this first. It loads asyncio without OpenSSL, which is 4 MB that a shim may never need.

gRPC brings its own TLS, and `ssl` can still be imported when a file is to be moved.
"""

import sys

if "ssl" not in sys.modules:
    sys.modules["ssl"] = None  # type: ignore[assignment]
    import asyncio  # noqa: F401

    del sys.modules["ssl"]
