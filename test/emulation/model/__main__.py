"""python -m model SOURCE OUT: moves a generated unit onto the model."""

import sys
from pathlib import Path

from . import on_model

source, out = map(Path, sys.argv[1:])
out.write_text(on_model(source.read_text()))
