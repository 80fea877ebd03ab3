import os
import shutil
import subprocess
import sys

PROGRAM = """
import sys
import callee
from tdtorch._utils import jit

jit.register_callee(callee.get_offset)

def compile_multiplier(factor):
    def multiply(x):
        return factor * x + callee.get_offset()

    return jit.kernel(multiply, "int64(int64)", dependencies=[callee])

kernels = [compile_multiplier(int(factor)) for factor in sys.argv[1:]]
print([kernel(10) for kernel in kernels], [len(kernel.stats.cache_hits) for kernel in kernels])
"""


def run_program(directory, cache_name, *factors, offset=0):
    """Return the kernels' results and cache hit counts, as printed by a new process."""
    (directory / "callee.py").write_text(f"def get_offset():\n    return {offset}\n")
    if not (program := directory / "program.py").exists():
        program.write_text(PROGRAM)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(directory / cache_name)}
    command = [sys.executable, "-B", program, *map(str, factors)]
    return subprocess.check_output(command, env=environment, text=True).strip()


def test_concurrently_cached_kernels_keep_their_own_code(tmp_path):
    # Concurrent first runs do not see each other's files, and either may write a shared name last.
    assert run_program(tmp_path, "first", 2) == "[20] [0]"
    assert run_program(tmp_path, "second", 3) == "[30] [0]"
    ignore_index = shutil.ignore_patterns("*.nbi")
    shutil.copytree(
        tmp_path / "second", tmp_path / "first", ignore=ignore_index, dirs_exist_ok=True
    )
    assert run_program(tmp_path, "first", 2, 3) == "[20, 30] [1, 1]"


def test_edited_dependency_or_truncated_file_is_recompiled(tmp_path):
    assert run_program(tmp_path, "cache", 2) == "[20] [0]"
    assert run_program(tmp_path, "cache", 2, offset=1) == "[21] [0]"
    for path in tmp_path.rglob("*.nbc"):
        path.write_bytes(path.read_bytes()[:100])
    assert run_program(tmp_path, "cache", 2) == "[20] [0]"
