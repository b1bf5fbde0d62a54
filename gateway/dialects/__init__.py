"""The APIs that callers speak, each translated to and from Chat Completions. No I/O."""
