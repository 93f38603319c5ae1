import os
import re
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_a_wheel_has_one_top_level_name_and_runs_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("tilec", "backends", "kernels"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-P", "-c", build], cwd=source, check=True, capture_output=True)
    zipfile.ZipFile(next(source.glob("dist/*.whl"))).extractall(site)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["tilec"]
    assert (site / "tilec/py.typed").exists()
    for name in ("backends", "kernels"):
        files = [path.relative_to(source) for path in (source / name).rglob("*") if path.is_file()]
        assert [path for path in files if not (site / "tilec" / path).exists()] == []
    use = """
import torch, tilec
with tilec.use_backend("triton"):
    print(tilec.kernels.matmul(torch.ones(2, 3), torch.ones(3, 1)).sum().item(), tilec.kernels.__file__)
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])}
    done = subprocess.run([sys.executable, "-c", use], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["6.0", str(site / "tilec/kernels/__init__.py")], done.stderr


def test_without_triton_and_cute_dsl_the_rest_works_and_says_what_is_missing():
    use = """
import sys
sys.modules.update(triton=None, cutlass=None, tvm_ffi=None)
import torch, tilec, tilec.cli
print(tilec.kernels.matmul(torch.ones(2, 3), torch.ones(3, 1)).sum().item())
for command in ("compile --backend triton", "compile --backend cutedsl", "export -o build/none", "verify --jobs 0"):
    print(tilec.cli.main([*command.split(), "examples/quick_start.py"]), flush=True)
"""
    done = subprocess.run([sys.executable, "-c", use], cwd=ROOT, capture_output=True, text=True)
    assert re.findall(r"^[\d.]+$", done.stdout, re.MULTILINE) == ["6.0", "1", "1", "1", "0"], done.stderr
    assert re.findall(r"needs the package (\S+), which", done.stderr) == ["triton", *["nvidia-cutlass-dsl"] * 2]
    assert "not run: triton: the triton backend needs the package triton" in done.stdout


def test_a_checkout_does_not_hide_another_package_called_kernels(tmp_path):
    (tmp_path / "kernels.py").write_text("owner = 'another'")
    shutil.copytree(ROOT / "kernels", tmp_path / "second_checkout/kernels")
    use = "from kernels import owner; import tilec; print(owner, tilec.kernels.matmul.__name__)"
    environment = {**os.environ, "PYTHONPATH": f"{tmp_path / 'second_checkout'}{os.pathsep}{tmp_path}"}
    done = subprocess.run([sys.executable, "-c", use], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["another", "matmul"], done.stderr


def test_the_quick_start(capsys):
    runpy.run_path(str(ROOT / "examples/quick_start.py"), run_name="__main__")
    assert "matches torch" in capsys.readouterr().out
