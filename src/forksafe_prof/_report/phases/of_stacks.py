"""Which phase of a model's loop a stack is in, or else which function stands for it."""

import re
from collections.abc import Callable
from functools import lru_cache

from forksafe_prof._report import frames, totals
from forksafe_prof._report.frames import Function
from forksafe_prof._report.stacks import Profile, Stack, Time

DATA, FORWARD, BACKWARD, OPTIMIZER = "wait for data", "forward", "backward", "optimizer"
COLLECTIVES, GPU_WAIT, COMPILE = "collectives", "wait for GPU", "compile"
EVALUATION, CHECKPOINTS, PREFILL, IMPORTS = "evaluation", "checkpoints", "prefill", "imports"

# A frame sets the phase unless a caller has set one of a higher rank. So a wait for data inside an
# evaluation is evaluation, and a forward pass that backward() repeats is backward. Forward and the optimizer
# are equals, since either can run inside the other.
_RANKS = {FORWARD: 1, OPTIMIZER: 1, PREFILL: 2, BACKWARD: 2, GPU_WAIT: 3, COLLECTIVES: 3}
_RANKS |= {DATA: 4, COMPILE: 4, EVALUATION: 5, CHECKPOINTS: 6, IMPORTS: 0}
SAVING = "fsprof (saving operators)"  # our own time, which must not pass for the program's
PHASES = frozenset([*_RANKS, SAVING])
_MOST_IN_USUAL_STEPS = 0.2  # of an evaluation's time
_BY_MARK = {
    frames.WAIT_FOR_BATCH: DATA,
    frames.FORWARD: FORWARD,
    frames.BACKWARD: BACKWARD,
    frames.OPTIMIZER: OPTIMIZER,
    frames.COLLECTIVE: COLLECTIVES,
    frames.GPU_SYNC: GPU_WAIT,
    frames.COMPILE: COMPILE,
}
# For `Function.look_up`. Lightning has two names for its package, so its paths begin below that.
_BY_FILE = (
    ("torch/utils/data/dataloader.py", "__iter__ __del__", DATA),
    ("accelerate/data_loader.py", "__iter__", DATA),
    ("transformers/trainer.py", "get_batch_samples _prepare_inputs", DATA),
    ("loops/fetchers.py", "", DATA),
    ("strategies/strategy.py", "batch_to_device", DATA),
    ("transformers/trainer.py", "compute_loss", FORWARD),
    ("strategies/strategy.py", "training_step", FORWARD),
    ("transformers/generation/utils.py", "_prefill", PREFILL),
    ("accelerate/accelerator.py", "backward", BACKWARD),
    ("strategies/strategy.py", "backward", BACKWARD),
    ("accelerate/optimizer.py", "step", OPTIMIZER),
    ("torch/amp/grad_scaler.py", "step", OPTIMIZER),
    ("torch/nn/modules/module.py", "zero_grad", OPTIMIZER),
    ("transformers/trainer.py", "evaluate predict", EVALUATION),
    ("transformers/trainer_seq2seq.py", "evaluate predict", EVALUATION),
    ("loops/evaluation_loop.py", "run", EVALUATION),
    ("torch/serialization.py", "save", CHECKPOINTS),
    ("torch/distributed/checkpoint/state_dict_saver.py", "", CHECKPOINTS),
    ("safetensors/torch.py", "save_file save_model", CHECKPOINTS),
    ("transformers/trainer.py", "_save_checkpoint save_model", CHECKPOINTS),
    ("transformers/modeling_utils.py", "save_pretrained", CHECKPOINTS),
    ("accelerate/accelerator.py", "save_state", CHECKPOINTS),
    ("callbacks/model_checkpoint.py", "_save_topk_checkpoint _save_last_checkpoint", CHECKPOINTS),
    ("trainer/trainer.py", "save_checkpoint", CHECKPOINTS),
)
_SAVES = re.compile(r"_?(save|write)_(checkpoint|ckpt)s?")
_EVALUATES = re.compile(r"(\w+_|_)?(eval|evaluate|evaluation|val|valid|validate|validation|test)(_\w+)?")


@lru_cache(maxsize=20_000)
def _phase_of(function: Function) -> str | None:
    if phase := _BY_MARK.get(function.marks()):
        return phase
    name = function.short_name
    if function.file and name == "forward":  # as in `model.forward(x)`, which passes no frame of torch's
        return FORWARD
    if function.is_own_code():
        return CHECKPOINTS if _SAVES.fullmatch(name) else None
    return function.look_up(_BY_FILE)


class StackPhases:
    """For the stacks of one thread, since what a function is depends on what it was seen to call."""

    def __init__(self, profile: Profile, in_usual_steps: Callable[[], Profile] | None) -> None:
        """With no steps there is no evaluation: to call all of an inference that would tell nothing."""
        self._has_steps = in_usual_steps is not None
        self._below: dict[Stack, set[str]] = {}  # for each stack that leads to a phase: those that it does
        for stack in profile.with_callees():
            caller = stack.parent
            while caller and (phase := _phase_of(stack.function)):
                if phase in (found := self._below.setdefault(caller, set())):
                    break
                found.add(phase)
                caller = caller.parent
        self._evaluators = self._find_evaluators(profile, in_usual_steps) if in_usual_steps else set()
        self._known: dict[Stack, tuple[str | None, Function | None]] = {}

    def name_of(self, stack: Stack) -> str | None:
        """Its phase, or else the name of the function that stands for it."""
        if phase := self._place(stack)[0] or (IMPORTS if stack.importing else None):
            return phase
        function = self._part_of(stack)
        return function.name if function else None

    def entry_of(self, stack: Stack, phase: str) -> Function | None:
        """The frame at which it entered this phase. None if it is in another."""
        found, entry = self._place(stack)
        return entry if found == phase else None

    def own_inside(self, stack: Stack, phase: str) -> Function | None:
        """The user's innermost function within this phase, unless that only leads to the model."""
        while stack.parent and stack not in self._below and self.entry_of(stack, phase):
            if stack.function.is_own_code():
                return stack.function
            stack = stack.parent
        return None

    def _part_of(self, stack: Stack) -> Function | None:
        """For a stack in no phase: the user's function, or what the loop called, or else the loop itself."""
        aside: list[Function] = []
        while stack.parent and stack not in self._below:
            aside.append(stack.function)
            stack = stack.parent
        if own := next(filter(Function.is_own_code, aside), None):
            return own
        named = (function for function in reversed(aside) if not totals.is_wrapper(function))
        called = (function for function in reversed(aside) if function.short_name == "__call__")
        return next(called, None) or next(named, stack.function if stack.parent else None)

    def _find_evaluators(self, profile: Profile, in_usual_steps: Callable[[], Profile]) -> set[Function]:
        """The user's functions that are named as evaluations are, and do what those do.

        They do not train, as `test_training` does. They take batches, or run a model apart from the usual
        step, unlike `validate_shapes` and a policy's `evaluate_actions`.
        """
        below: dict[Function, set[str]] = {}
        for stack, phases in self._below.items():
            if stack.function.is_own_code() and _EVALUATES.fullmatch(stack.function.short_name):
                below.setdefault(stack.function, set()).update(phases)
        total, usual = (profile.by_total(), in_usual_steps().by_total()) if below else ({}, {})

        def is_rare(function: Function) -> bool:
            return usual.get(function, Time()).wall_ns < _MOST_IN_USUAL_STEPS * total[function].wall_ns

        return {
            function
            for function, phases in below.items()
            if not phases & {BACKWARD, OPTIMIZER}
            and (DATA in phases or (FORWARD in phases and is_rare(function)))
        }

    def _place(self, stack: Stack) -> tuple[str | None, Function | None]:
        path = []
        while stack.parent and stack not in self._known:
            path.append(stack)
            stack = stack.parent
        phase, entry = self._known.get(stack, (None, None))
        for stack in reversed(path):
            function = stack.function
            inner = EVALUATION if function in self._evaluators else _phase_of(function)
            inner = inner if self._has_steps or inner != EVALUATION else None
            if inner and inner != phase and (not phase or _RANKS[inner] >= _RANKS[phase]):
                phase, entry = inner, function
            elif phase == OPTIMIZER and not inner and self._is_closure(stack):
                phase, entry = None, None
            self._known[stack] = phase, entry
        return phase, entry

    def _is_closure(self, stack: Stack) -> bool:
        """Whether an optimizer's `step` called it to run the model."""
        function = stack.function
        runs_model = bool(self._below.get(stack, set()) & {FORWARD, BACKWARD})
        return (
            runs_model and bool(function.file) and not function.is_torch() and function.short_name != "step"
        )
