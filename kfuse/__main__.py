"""`python -m kfuse`."""

from kfuse.cli import main

raise SystemExit(main())
