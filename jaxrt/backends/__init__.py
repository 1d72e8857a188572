"""How operators run fast on each platform. What they mean is in `ops/`."""
