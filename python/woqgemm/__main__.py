"""`python -m woqgemm` is the `woqgemm` command."""

import sys

from woqgemm.cli.main import main

sys.exit(main())
