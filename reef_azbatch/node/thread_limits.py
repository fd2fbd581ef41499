"""Keeps numerical libraries to a container's cores. Left alone, each starts a thread for every node core.

OpenBLAS, MKL, BLIS, numexpr, Arrow and PyTorch all fall back on OMP_NUM_THREADS. Their own variables are left
unset, because those would outrank an OMP_NUM_THREADS that a script or a shell command sets later.
"""

OMP = "OMP_NUM_THREADS"
_OUTRANK_OMP = (
    "OPENBLAS_NUM_THREADS",
    "OPENBLAS_DEFAULT_NUM_THREADS",
    "GOTO_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)
_IGNORE_OMP = ("VECLIB_MAXIMUM_THREADS", "NUMBA_NUM_THREADS")
# Not to be inherited from a node or an image, which cannot know the container's size.
THREAD_VARIABLES = frozenset((OMP, *_OUTRANK_OMP, *_IGNORE_OMP))


def thread_limits(cores: float, chosen: str | None) -> dict[str, str]:
    """The variables to put beneath the user's own. `chosen` is the user's OMP_NUM_THREADS, if any."""
    whole_cores = str(max(int(cores), 1))
    outermost = (chosen or "").partition(",")[0].strip()  # OpenMP takes a count for each level of nesting.
    threads = outermost if outermost.isdecimal() and outermost.strip("0") else whole_cores
    # The last is what n_jobs=-1 means to joblib and scikit-learn.
    return {**dict.fromkeys((OMP, *_IGNORE_OMP), threads), "LOKY_MAX_CPU_COUNT": whole_cores}
