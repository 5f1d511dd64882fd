"""What torch.export would leave out without a word. Each is made good, or refused."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from koila._assumptions import Reads
from koila._calls import Call, Model
from koila._contents import is_same
from koila._errors import CaptureError
from koila._places import current_place, place_of_function
from koila._trees import PLAIN, Withheld

FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
BACKWARD_HOOKS = ("_backward_pre_hooks", "_backward_hooks")

Assignment = tuple[dict[str, Any], str, object]  # a module's dictionary, a name and a value


def refuse_custom_gradients(outputs: Iterable[Tensor]) -> None:
    """A capture holds an autograd.Function's forward, and would differentiate that instead."""
    pending = [output.grad_fn for output in outputs]
    seen = set()
    while pending:
        node: Any = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending += (earlier for earlier, _ in node.next_functions)
        kind = vars(type(node)).get("_forward_cls") if isinstance(node, BackwardCFunction) else None
        # The only work of torch's function for modules' backward hooks is to call them.
        if kind is not None and kind.__name__ != "BackwardHookFunction":
            raise CaptureError(
                f"{kind.__name__} has a backward of its own, which a plan cannot run\n"
                f"{place_of_function(kind.backward)}\nSpell it with detach(), as in "
                "x + (f(x) - x).detach(), or fit only the submodules around it"
            )


@contextlib.contextmanager
def noting_assignments() -> Iterator[dict[int, str]]:
    """The line at which each tensor, by its id, was made a buffer."""
    places: dict[int, str] = {}
    with nn.modules.module.register_module_buffer_registration_hook(
        lambda module, name, buffer: places.update({id(buffer): f"\n{current_place()}"})
    ):
        yield places


def keep_assigned_buffers(
    before: Mapping[str, Tensor],
    root: nn.Module,
    outputs: dict[str, Tensor],
    places: Mapping[int, str],
) -> None:
    """Turns `self.buffer = value` into a write. torch.export would drop it."""
    after = weights_of(root)
    assigned = [name for name in {**before, **after} if before.get(name) is not after.get(name)]
    buffers = dict(root.named_buffers(remove_duplicate=False))
    for name in assigned:
        old, new = before.get(name), buffers.get(name)
        if old is None or new is None or (old.shape, old.dtype) != (new.shape, new.dtype):
            raise CaptureError(
                f"forward replaces {name}, and a plan can only give a buffer new elements"
                f"{places.get(id(new), '')}\nDo it outside forward. If it is a cache, fill it by "
                "one call of model.original"
            )
    if assigned:  # any of these may be a view of a buffer's old value
        outputs |= {name: output.clone() for name, output in outputs.items()}
    for name, value in [(name, after[name].detach().clone()) for name in assigned]:
        before[name].copy_(value)


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    return weights | dict(module.named_buffers(remove_duplicate=False))


def assigned_attributes(reads: Reads) -> list[Assignment]:
    """What each call must set as forward did. A value that a plan lacks must not be stale."""
    assignments: list[Assignment] = []
    for key, module in reads.modules.items():
        if key not in reads.paths or isinstance(module, nn.RNNBase):  # which relists its weights
            continue
        # weight_norm and its like compute an attribute afresh before each use.
        hooks = module._forward_pre_hooks.values()
        derived = {getattr(hook, "name", getattr(hook, "_tensor_name", None)) for hook in hooks}
        for name, value in vars(module).items():
            before = reads.before[key].get(name)
            if name == "training" or "hook" in name or name in derived or is_same(value, before):
                continue
            what = f"{reads.label(module)}.{name}"
            if name in reads.names[key]:
                raise CaptureError(
                    f"forward reads and then changes {what}, which a plan would not do again\n"
                    f"{place_of_function(type(module).forward)}\nMake it a buffer, or change it "
                    "outside forward. If it is a cache, fill it by one call of model.original"
                )
            lacking = Withheld(what, "forward sets it, and a plan cannot. Return it instead")
            assignments.append((vars(module), name, value if isinstance(value, PLAIN) else lacking))
    return assignments


def inner_hooks(reads: Reads, root: nn.Module, kinds: Iterable[str]) -> str:
    """Names their owners. The outermost module's hooks run as ever. So do those of parameters."""
    inner = {reads.label(m): vars(m) for m in reads.modules.values() if vars(m) is not vars(root)}
    inner["all modules"] = {name: getattr(nn.modules.module, f"_global{name}") for name in kinds}
    owners = [
        label
        for label, state in inner.items()
        if any(_is_users(hook) for kind in kinds for hook in state.get(kind, {}).values())
    ]
    return ", ".join(owners[:3]) + (f" and {len(owners) - 3} more" if len(owners) > 3 else "")


def refuse_hooks_around_loss(model: Model, call: Call) -> None:
    """They would be given the target among the arguments, and the loss for the output."""
    if model.applies_criterion(call):
        state = vars(model.module)
        if any(
            _is_users(h) for kind in FORWARD_HOOKS + BACKWARD_HOOKS for h in state[kind].values()
        ):
            raise CaptureError(
                f"{model.name} has hooks, which would see the criterion's loss and not the "
                "module's output. Remove them, or leave out loss= and call the criterion yourself"
            )


def _is_users(hook: object) -> bool:
    """These libraries' hooks compute a weight, collect a result or follow the capture itself."""
    origin = getattr(inspect.getmodule(hook), "__name__", "")
    return not origin.startswith(("torch.nn.utils", "torch._export", "transformers."))
