"""How every numba kernel is compiled."""

import hashlib
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

PACKAGE = Path(__file__).parents[1]
IMPORT = re.compile(r"^from esvo_py\.?([\w.]*) import (\([^)]*|.*)", re.MULTILINE)

# Reordered sums let loops vectorise; NaN and infinity keep their meaning.
FAST_MATH = {"reassoc", "contract", "arcp", "nsz", "afn"}


def kernel(function: Function) -> Function:
    """Compiled on first use, cached on disk (in the user's cache if the install is read-only), and free of the GIL."""
    # numba watches only the kernel's own file, but it compiles in the constants and helpers of imported files too.
    # It names the cache file after the function, so a change to any of them selects a new file.
    function.__qualname__ += f"_{source_digest(Path(function.__code__.co_filename))}"
    # A kernel that calls another gets its own copy. A shared one would round as whichever copy was loaded first.
    options: Any = {"fastmath": FAST_MATH, "error_model": "numpy", "no_cfunc_wrapper": True}  # nothing calls it from C
    compiler = numba.njit(cache=True, nogil=True, forceinline=True, **options)
    return cast(Function, compiler(function))


@cache
def source_digest(file: Path) -> str:
    """A hash of a source file and of every file of this package that it imports, directly or not."""
    files = [file]
    for known in files:  # the list grows as imports are found
        files += [imported for imported in _imports(known) if imported not in files]
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:8]


@cache
def _imports(file: Path) -> list[Path]:
    candidates = []
    for module, names in IMPORT.findall(file.read_text("utf-8")):
        path = PACKAGE.joinpath(*module.split("."))
        candidates += [path, *(path / name for name in re.findall(r"\w+", names))]
    return [source for path in dict.fromkeys(candidates) if (source := path.with_name(f"{path.name}.py")).is_file()]


def inline(function: Function) -> Function:
    """A helper that is compiled into the kernels that call it."""
    return cast(Function, numba.njit(inline="always", fastmath=FAST_MATH, error_model="numpy")(function))


def _prefetch(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), ir.IntType(8).as_pointer())
        hints = [ir.Constant(ir.IntType(32), value) for value in (0, 3, 1)]  # to read, to keep, data
        kind = ir.FunctionType(ir.VoidType(), [address.type, *(hint.type for hint in hints)])
        builder.call(builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind), [address, *hints])

    return numba.void(array, numba.intp), generate


# In a kernel, `prefetch(array, flat_index)` starts to load an element into the cache. Any index is safe.
prefetch = cast(Callable[[Any, Any], None], intrinsic(_prefetch))
