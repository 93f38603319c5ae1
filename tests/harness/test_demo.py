import shlex
from pathlib import Path

from tilec.cli import main
from tilec.harness import demo, workers

ROOT = Path(__file__).parents[2]
RACY = """import tilec as tc
M, N = tc.dims("M N")
@tc.kernel
@tc.example(M=64)
def shift(x: tc.Tensor[M]):
    for m in tc.grid(tc.tiles(M)):
        x[m] = x[m + 1]
"""


def test_the_demo_compiles_verifies_and_suggests_commands_that_work(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(workers, "default_jobs", lambda: 0)
    monkeypatch.chdir(ROOT)
    assert demo.main(["examples/rms_norm.tile"], tmp_path) == 0
    for backend in demo.BACKENDS:
        (cubin,) = (tmp_path / backend).glob("*.cubin")
        assert cubin.read_bytes().startswith(b"\x7fELF")
    report, _, steps = capsys.readouterr().out.partition("Try next:\n")
    assert "runs matched the float64 reference" in report
    commands = [shlex.split(line, comments=True) for line in steps.splitlines()]
    assert [Path(command[1]).exists() for command in commands if command[0] == "less"] == [True, True]
    assert [main(command[2:]) for command in commands if "explain" in command or "verify" in command] == [0, 0]


def test_the_demo_fails_if_verification_does(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(workers, "default_jobs", lambda: 0)
    monkeypatch.setattr(demo, "BACKENDS", ())
    (tmp_path / "shift.tile").write_text(RACY)
    assert demo.main([str(tmp_path / "shift.tile")], tmp_path) == 1
    assert "Try next" not in capsys.readouterr().out
