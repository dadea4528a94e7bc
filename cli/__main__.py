import sys

from gputop_llm.cli.main import main

sys.exit(main())
