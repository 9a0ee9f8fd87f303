"""`python -m thinklab` is the `thinklab` command."""

from thinklab.cli import main

raise SystemExit(main())
