"""Files that the cache takes for libraries, made without a compiler."""

import shutil
from pathlib import Path

ELF_FILE = Path(shutil.which("true"))


def write_library(path, label=""):
    path.write_bytes(ELF_FILE.read_bytes() + label.encode())
    return path


def label_of(path):
    return path.read_bytes().removeprefix(ELF_FILE.read_bytes()).decode()
