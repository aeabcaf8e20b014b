"""`python -m harness` is the `conform` command."""

from harness._cli.main import main

raise SystemExit(main())
