"""A rank that rank 0 has started. Its arguments are where they meet, and its number."""

import sys
from pathlib import Path

from stoker.startup.follower import follow

follow(Path(sys.argv[1]), int(sys.argv[2]))
