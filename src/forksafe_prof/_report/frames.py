"""What a function's name and file say about it: whose code it is, and what a thread inside it is doing."""

import os
import re
import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple, TypeVar

_Value = TypeVar("_Value")

# A *mark* is a bit that says what a thread is doing while inside a function. A stack has the marks of all
# its frames.
(
    IMPORT,
    SPAWN,  # a new interpreter gets ready to run a multiprocessing target
    WAIT_FOR_BATCH,
    PRODUCE_BATCH,
    FORWARD,
    BACKWARD,
    OPTIMIZER,
    COLLECTIVE,  # it cannot go on until its peers have arrived
    GPU_SYNC,
    COMPILE,
    RECEIVE,  # from a queue or pipe
    SEND,
    POOL_WORKER,
    POOL_FEEDER,  # the parent's threads that pass tasks and results
    POOL_WAIT,  # for results, or for workers to end
    POOL_START,
    THREAD_JOIN,
    SIGNAL,  # waits on an event or a condition
    SEMAPHORE,
    AWAIT_REQUEST,  # a server has nothing to do
    SUBPROCESS,
    MANAGER_CALL,
    MANAGER_LOCK,
    LOOP_CALLBACK,
    THREAD_TASK,
    AWAIT,  # an idle event loop; the frames after this one are the coroutines that wait
) = (1 << bit for bit in range(26))
TRANSFER = RECEIVE | SEND

# The end of a file's path, the functions in it (empty for all), and their mark. The functions have no class
# in their names, since Kineto gives none.
_BY_FILE = (
    ("multiprocessing/spawn.py", "spawn_main _main prepare", SPAWN),
    ("torch/utils/data/dataloader.py", "__next__", WAIT_FOR_BATCH),
    ("torch/utils/data/_utils/fetch.py", "fetch", PRODUCE_BATCH),
    ("torch/nn/modules/module.py", "_call_impl", FORWARD),
    ("torch/_tensor.py", "backward", BACKWARD),
    ("torch/autograd/__init__.py", "backward grad", BACKWARD),
    ("torch/optim/optimizer.py", "wrapper zero_grad", OPTIMIZER),
    ("torch/distributed/distributed_c10d.py", "", COLLECTIVE),
    ("torch/distributed/_functional_collectives.py", "", COLLECTIVE),
    ("torch/nn/parallel/distributed.py", "_pre_forward _sync_buffers", COLLECTIVE),
    ("torch/cuda/__init__.py", "synchronize", GPU_SYNC),
    ("torch/cuda/streams.py", "synchronize", GPU_SYNC),
    ("torch/_dynamo/convert_frame.py", "_compile", COMPILE),
    # Not the whole file: the closures that it returns run on every step.
    (
        "torch/_inductor/compile_fx.py",
        "compile_fx compile_fx_aot compile_fx_inner _compile_fx_inner",
        COMPILE,
    ),
    ("torch/_inductor/compile_fx.py", "bw_compiler compile_fx_backward fx_codegen_and_compile", COMPILE),
    ("torch/_inductor/async_compile.py", "", COMPILE),
    ("queue.py", "get", RECEIVE),
    ("multiprocessing/queues.py", "get", RECEIVE),
    ("multiprocessing/connection.py", "recv recv_bytes poll", RECEIVE),
    ("multiprocessing/queues.py", "put _feed", SEND),
    ("multiprocessing/connection.py", "send send_bytes", SEND),
    ("multiprocessing/pool.py", "worker", POOL_WORKER),
    ("concurrent/futures/process.py", "_process_worker", POOL_WORKER),
    ("multiprocessing/pool.py", "_handle_tasks _handle_results _handle_workers", POOL_FEEDER),
    ("concurrent/futures/process.py", "run submit", POOL_FEEDER),
    ("multiprocessing/pool.py", "wait next join terminate", POOL_WAIT),
    ("multiprocessing/process.py", "join", POOL_WAIT),
    ("concurrent/futures/_base.py", "result wait as_completed __exit__", POOL_WAIT),
    ("multiprocessing/process.py", "start", POOL_START),
    ("multiprocessing/pool.py", "__init__", POOL_START),
    ("multiprocessing/pool.py", "workloop", POOL_WORKER),  # billiard's
    ("multiprocessing/queues.py", "get_payload", RECEIVE),
    ("loky/process_executor.py", "_process_worker", POOL_WORKER),
    ("loky/process_executor.py", "run submit", POOL_FEEDER),
    ("loky/backend/queues.py", "put _feed", SEND),
    ("joblib/parallel.py", "_retrieve retrieve", POOL_WAIT),
    ("concurrent/futures/thread.py", "run", THREAD_TASK),
    ("queue.py", "put", SEND),
    ("queue.py", "join", POOL_WAIT),
    ("multiprocessing/queues.py", "join", POOL_WAIT),
    ("threading.py", "join _shutdown", THREAD_JOIN),
    ("threading.py", "wait", SIGNAL),
    ("threading.py", "acquire", SIGNAL | SEMAPHORE),
    ("multiprocessing/synchronize.py", "wait", SIGNAL),
    ("multiprocessing/connection.py", "wait", SIGNAL),
    ("socket.py", "accept", AWAIT_REQUEST),
    ("socketserver.py", "get_request", AWAIT_REQUEST),
    ("subprocess.py", "", SUBPROCESS),
    ("multiprocessing/managers.py", "_callmethod", MANAGER_CALL),
    ("multiprocessing/managers.py", "acquire __enter__", MANAGER_LOCK),
    ("asyncio/events.py", "_run", LOOP_CALLBACK),
)
# These libraries are copies of multiprocessing, and keep its files and functions.
_COPIES = re.compile(r"(?<![^/])(multiprocess|billiard)/(?=[^/]*$)")
# Ranges, operators and C functions have no file.
_BY_NAME = (
    (re.compile(r"wait for batch$|enumerate\(DataLoader\)#"), WAIT_FOR_BATCH),
    (re.compile(r"produce batch$"), PRODUCE_BATCH),
    (re.compile(r"nn\.Module: |DistributedDataParallel\.forward$"), FORWARD),
    (re.compile(r"autograd::engine::evaluate_function|torch::autograd::|\w+Backward\d*$"), BACKWARD),
    (re.compile(r"Optimizer\.(step|zero_grad)#"), OPTIMIZER),
    (re.compile(r"(gloo|nccl|mpi|ucc|xccl|hccl):|c10d::"), COLLECTIVE),
    (re.compile(r"cu\w*Synchronize"), GPU_SYNC),
    (re.compile(r"wait for compile job$|.* \(dynamo_timed\)$"), COMPILE),
    (re.compile(r"\(await\)$"), AWAIT),
)
_BARRIERS = ("Barrier.wait", "Barrier._wait")
_BLOCKING = re.compile(
    r"(^|[. ])(sleep|acquire|wait|waitpid|select|poll|accept|recv|recv_into|_recv|read|_wait_for_tstate_lock)"
    r"(>?$| of )|(Lock|lock)\.__enter__$"
    r"|_ThreadHandle\.join$|SimpleQueue\.get$"
    r"|_handle_tasks$|^wait for |_MultiProcessingDataLoaderIter\.__next__$|^(gloo|nccl):|^cu\w*Synchronize"
)
_INSTALLED = re.compile(r"/(site|dist)-packages/|/lib(64)?/python3[.\dt]*/")
_TORCH = re.compile(r"(^|/)torch/")
_COMMAND = re.compile(r"/bin/[^/]+(?<!\.py)$")
# Kineto cuts the folders of sys.path off a file's path, so only a name tells a package from the user's code.
# Names that projects also give to their own folders, such as `datasets`, are left out.
_WELL_KNOWN = sys.stdlib_module_names | frozenset(
    """PIL accelerate aiohttp albumentations apex av boto3 botocore bitsandbytes cv2 dask decord deepspeed
    diffusers einops fairscale flash_attn flax fsspec functorch google grpc gym gymnasium h5py httpx
    huggingface_hub imageio jax joblib keras kornia librosa lightning lightning_fabric lightning_utilities
    matplotlib mlflow monai networkx numba numpy nvidia pandas peft polars psutil pyarrow pydantic
    pytorch_lightning ray requests s3fs safetensors scipy sentencepiece skimage sklearn soundfile sympy
    tensorboard tensorboardX tensordict tensorflow tiktoken timm tokenizers torch torch_geometric torchaudio
    torchcodec torchdata torchmetrics torchrec torchrl torchtext torchvision tqdm transformer_engine
    transformers triton trl typing_extensions urllib3 vllm wandb webdataset xformers yaml zarr""".split()  # noqa: SIM905
)
_INLINE = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_KINETO = re.compile(r"(.*)\((\d{1,9})\): (.*)", re.DOTALL)
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


class Function(NamedTuple):
    name: str
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        place = f"{os.path.basename(self.file)}:{self.line}" if self.line else os.path.basename(self.file)
        return f"{self.name} ({place})" if place else self.name

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]

    def marks(self) -> int:
        return _marks(self)

    def look_up(self, table: Iterable[tuple[str, str, _Value]]) -> _Value | None:
        """A row has the end of a library file's path, the functions in it (empty for all), and a value."""
        for file, names, value in table:
            if self.is_in(file) and (not names or self.short_name in names.split()):
                return value
        return None

    def is_in(self, file: str) -> bool:
        """`file` is the end of a library's path."""
        path = _library_path(self.file)
        return path.endswith(file) and path[-len(file) - 1 : -len(file)] in ("", "/")

    def is_torch(self) -> bool:
        return bool(_TORCH.search(self.file)) and not self.is_own_code()

    def is_own_code(self) -> bool:
        """Not Python's, and not an installed package's, such as the script `bin/torchrun` that starts it."""
        return _is_users_file(self.file) and not (self.name == "<module>" and _COMMAND.search(self.file))

    def is_inline(self) -> bool:
        """True for a comprehension or generator expression, whose time goes to the function that runs it."""
        return self.name.endswith(_INLINE)

    def begins_a_child(self) -> bool:
        """True where a multiprocessing child begins. After a fork, the callers are only its parent's.

        From Python 3.13 a forked child runs its exit function later, under those callers too.
        """
        if self.name == "_exit_function":
            return self.is_in("multiprocessing/util.py")
        return self.short_name == "_bootstrap" and self.is_in("multiprocessing/process.py")

    def calls_a_target(self) -> bool:
        return self.short_name == "run" and self.is_in("multiprocessing/process.py")

    def is_known_to_wait(self) -> bool:
        return bool(_BLOCKING.search(self.name)) and not self.is_own_code()


@lru_cache(maxsize=4096)
def _marks(function: Function) -> int:
    if not function.file:
        return next((mark for pattern, mark in _BY_NAME if pattern.match(function.name)), 0)
    if function.name in _BARRIERS:
        return COLLECTIVE
    return function.look_up(_BY_FILE) or 0


@lru_cache(maxsize=4096)
def _is_users_file(file: str) -> bool:
    if file == "<dynamic-code>":  # what cloudpickle calls the file of a function that it sends to a worker
        return True
    if not file or file.startswith("<") or _INSTALLED.search(file):
        return False
    return file.partition("/")[0].removesuffix(".py") not in _WELL_KNOWN


@lru_cache(maxsize=4096)
def _library_path(file: str) -> str:
    return _COPIES.sub("multiprocessing/", file)


# Stands for the CPU time of native threads that no Python thread was waiting for.
NATIVE_THREADS = Function("(native threads)")


def at_lines(frames: Iterable[tuple[Function, int]]) -> list[Function]:
    """From each function and its current line, outermost first, to functions whose `line` is that one.

    A comprehension that runs in the function that holds it gives that function its line, as one does that
    Python has inlined.
    """
    found: list[Function] = []
    for function, line in frames:
        if not found or not function.is_inline():
            found.append(Function(function.name, function.file, line))
        elif found[-1].file == function.file and _holder(function.name) == found[-1].name:
            found[-1] = found[-1]._replace(line=line)
    return found


def _holder(name: str) -> str:
    """The function in whose text a comprehension stands."""
    while name.endswith((*_INLINE, "<locals>")):
        name = name.rpartition(".")[0]
    return name or "<module>"


def from_kineto(name: str) -> Function:
    if found := _KINETO.fullmatch(name):
        return Function(found[3], found[1], int(found[2]))
    return Function(_ADDRESS.sub("", name))
