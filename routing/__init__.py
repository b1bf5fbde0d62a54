"""Where a request should go. No I/O: time is passed in."""
