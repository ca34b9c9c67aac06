"""Other libraries, and whole programs. This imports nothing, so that `kfuse exec` starts quickly."""
