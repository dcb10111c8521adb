"""`marginboost compile`."""

import subprocess

from marginboost.cli.terminal import print_note
from marginboost.utils.errors import InputError


def compile() -> None:
    """Compile every kernel now, so that no later run waits for one. For container builds."""
    from marginboost.cli import precompile
    from marginboost.jit.cache import find_writable_directory, list_cache_directories
    from marginboost.utils.parallel import resolve_n_threads, run_for_each

    directory = find_writable_directory()
    if directory is None:
        paths = " or ".join(map(str, list_cache_directories()))
        raise InputError(f"Cannot write to {paths}. Set NUMBA_CACHE_DIR to a writable directory.")
    print_note("Compiling the kernels. This takes up to a minute.")

    def run_job(job: str) -> None:
        subprocess.run(precompile.build_command(job), check=True)

    run_for_each(run_job, list(precompile.JOBS), resolve_n_threads(None))
    print_note(f"They are in {directory}")
