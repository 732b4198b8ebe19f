import sys

from fxfuse.tools.cli import main

sys.exit(main())
