import sys

from gpumem_magic.cli.commands import main

sys.exit(main())
