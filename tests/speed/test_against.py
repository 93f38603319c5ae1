import subprocess
import sys

import pytest

from tests.speed import against

CALL = """
import pickle, torch, earlier_tilec, tilec
from tests.speed.against import shared_cases
from tilec.harness import bench
from tilec.kernels.benchmarks.gemm import _gated_case

assert earlier_tilec.Kernel is not tilec.Kernel
case = pickle.loads(pickle.dumps(next(shared_cases(["dual_gemm"], "HEAD"))))
small, cpu = _gated_case(8, 64, 40, "bf16"), torch.device("cpu")
(peer,) = bench.contenders(case, [])
entry = bench.check(small, peer, bench.expected_outputs(small, cpu), cpu)
assert entry.name == "HEAD" and not entry.problem and entry.error > 0
"""


@pytest.mark.skipif(not (against.ROOT / ".git").exists(), reason="needs the git history")
def test_an_unpacked_commit_runs_a_case_beside_this_one(tmp_path):
    against.unpack("HEAD", tmp_path)
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path.append(sys.argv[1]){CALL}", tmp_path],
        check=True,
        cwd=against.ROOT,
    )
