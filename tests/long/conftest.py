import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path += [
    str(ROOT / folder) for folder in ("bench", "tests/cluster", "tests/gpu", "tests/python")
]
