"""Why prompt tokens were not read from cache, told from hashes and offsets alone."""
