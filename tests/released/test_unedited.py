import hashlib
from pathlib import Path

TESTS = Path(__file__).parents[1]


def test_the_frozen_files_are_as_they_were():
    recorded = dict(reversed(line.split()) for line in (TESTS / "released/SHA256SUMS").read_text().splitlines())
    files = [path for folder in ("released/frozen", "stored/1") for path in (TESTS / folder).rglob("*")]
    files = [path for path in files if path.is_file() and "__pycache__" not in path.parts]
    found = {path.relative_to(TESTS).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
    assert found == recorded
