import json
import subprocess
import sys


def test_the_sweep_shows_mpi_beside_ours(tmp_path):
    command = (
        "-m torch.distributed.run --standalone --nproc-per-node 2 -m fp8comm bench collectives"
    )
    command += " --device cpu --collectives all_gather reduce_scatter all_reduce --formats mxfp8"
    arguments = [*command.split(), "--sizes", "4k", "--seconds", "0", "--json", tmp_path / "a.json"]
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    rows = json.loads((tmp_path / "a.json").read_text())["results"]
    assert [row["format"] for row in rows] == ["stock", "exact", "mxfp8", "MPICH"] * 3
    assert all(row["speedup_over_mpi"] > 0 for row in rows) and "vs MPI" in result.stdout
