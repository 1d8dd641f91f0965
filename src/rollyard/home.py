"""Where state lives."""

import os
from pathlib import Path

import platformdirs


def home() -> Path:
    return Path(os.environ.get("ROLLYARD_HOME") or platformdirs.user_data_dir("rollyard")).expanduser().resolve()
