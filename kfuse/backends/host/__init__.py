"""What the cpu and sim devices share: lowering NVPTX IR to the host, and the runtime that runs it."""
