import sys

from cnaps.commands.main import main

sys.exit(main())
