"""The prompt that all dialects share: as the engine is sent it, and as the router hashes it."""
