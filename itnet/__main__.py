"""Run the command line as ``python -m itnet``."""

from itnet.cli import main

raise SystemExit(main())
