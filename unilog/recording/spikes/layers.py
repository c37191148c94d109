"""Takes the norms of a torch model's outputs and gradients on its device, in a few fused calls and with no wait."""

from __future__ import annotations

import inspect
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from unilog.journal.calls import LayerNorms
from unilog.loggables import device
from unilog.loggables.shares import is_copy, is_dtensor
from unilog.recording.probes.subjects import TorchSubject
from unilog.recording.probes.updates import unless_compiling
from unilog.util.notices import Notices

_HELD_BYTES = 2**25  # of outputs, which must not outlive their use by much
_MOST_GROUPS = 1_000
_MOST_HOOKED = 32  # parameters; a backward pass that reaches any of them is heard


class LayerReader:
    """Calls `heard` with the gradients' norms as a backward pass ends: reduced by the ranks, and not yet clipped."""

    def __init__(self, model: object, heard: Callable[[LayerNorms], None], notices: Notices) -> None:
        self.subject = TorchSubject(model)
        self.is_sharded = False
        self._heard = heard
        self._notices = notices
        self._scaler: Any = None
        self._updates = 0
        self._has_read = False
        self._is_queued = False
        self._parameters: list[tuple[str, Any]] = []
        self._layers: dict[int, str] = {}
        self._held: list[tuple[str, Any]] = []
        self._held_bytes = 0
        self._outputs: list[LayerNorms] = []
        self._handles: list[Any] = []
        self._hook()

    @property
    def may_be_skipped(self) -> bool:
        """Whether a scaler may skip the update. One shows itself only at the first update that it allows."""
        return self._scaler is not None or not self._updates

    def _hook(self) -> None:
        self.release()
        subject = self.subject
        named = [(name.rpartition(".")[0] or name, one) for name, one in subject.weights() if one.requires_grad]
        self._parameters = named
        self.is_sharded = subject.is_sharded()
        for _, parameter in named[:: len(named) // _MOST_HOOKED + 1] + named[-1:]:
            self._handles.append(parameter.register_post_accumulate_grad_hook(self._in_backward))
        if subject.lacks("activations") is None:
            self._layers = {id(one): name for name, one in subject.layers() if any(True for _ in one.parameters(False))}
            hooks = sys.modules["torch"].nn.modules.module
            self._handles.append(hooks.register_module_forward_hook(unless_compiling(self._after_forward)))

    def release(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def note_update(self) -> None:
        """An optimizer is about to update the model."""
        torch = sys.modules["torch"]
        self._updates += 1
        if self._updates == 1:  # nothing but the calls in progress leads from an optimizer to its scaler
            callers = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
            owners = (frame.f_locals.get("self") for frame in callers if frame.f_code.co_name == "step")
            self._scaler = next(
                (one for one in owners if isinstance(one, torch.amp.GradScaler) and one.is_enabled()), None
            )
        elif not self._has_read and self._updates & (self._updates - 1) == 0:  # it has other parameters by now
            self._hook()
        self._has_read = False

    def take_outputs(self) -> list[LayerNorms]:
        """Of the layers that have run since the last call."""
        self._reduce_held()
        outputs, self._outputs = self._outputs, []
        self._is_queued = False  # a backward pass may have failed
        return outputs

    def _after_forward(self, layer: Any, inputs: object, output: Any) -> None:
        if (name := self._layers.get(id(layer))) is None or not layer.training:
            return
        while isinstance(output, tuple | list | Mapping) and output:
            output = next(iter(output.values() if isinstance(output, Mapping) else output))
        torch = sys.modules["torch"]
        is_plain = type(output) is torch.Tensor and output.layout is torch.strided and not output.is_nested
        if is_plain and output.is_floating_point():
            self._held.append((name, output.detach()))
            self._held_bytes += output.nbytes
            if self._held_bytes > _HELD_BYTES:
                self._reduce_held()

    def _reduce_held(self) -> None:
        held, self._held, self._held_bytes = self._held, [], 0
        if held and len(self._outputs) < _MOST_GROUPS:
            with self._notices.guard("Reading the layers' outputs for spikes="):
                self._outputs.append(_on_their_way(held, _norms([output for _, output in held])))

    def _in_backward(self, parameter: object) -> None:
        if not self._is_queued:
            self._is_queued = True
            # torch has no public hook for a backward pass's end. Queued twice, it comes after those of DDP and FSDP.
            queue = sys.modules["torch"].autograd.Variable._execution_engine.queue_callback  # noqa: SLF001
            queue(lambda: queue(self._after_backward))

    def _after_backward(self) -> None:
        self._is_queued = False
        self._has_read = True
        with self._notices.guard("Reading the gradients for spikes="):
            gradients = [(name, grad) for name, one in self._parameters if (grad := one.grad) is not None]
            if gradients:
                norms = _norms([_own_part(gradient) for _, gradient in gradients])
                if self._scaler is not None:
                    norms /= self._scaler.scale(norms.new_ones(()))
                self._heard(_on_their_way(gradients, norms))


def _own_part(gradient: Any) -> Any:
    """What this rank adds to a gradient's norm."""
    if is_dtensor(gradient):
        return gradient.to_local().new_zeros(1) if is_copy(gradient) else gradient.to_local()
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def _norms(tensors: Sequence[Any]) -> Any:
    torch = sys.modules["torch"]
    groups: dict[Any, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        groups[tensor.device, tensor.dtype].append(index)
    with torch.no_grad():
        found = []
        for (_, dtype), indices in groups.items():
            wide = torch.promote_types(dtype, torch.float32)
            norms = torch._foreach_norm([tensors[index] for index in indices], 2, dtype=wide)  # noqa: SLF001
            found.append(torch.stack(norms).to(tensors[0].device, torch.float32, non_blocking=not tensors[0].is_cpu))
        if len(found) == 1:
            return found[0]
        by_index = dict(zip((index for indices in groups.values() for index in indices), torch.cat(found), strict=True))
        return torch.stack([by_index[index] for index in range(len(tensors))])


def _on_their_way(named: Sequence[tuple[str, Any]], norms: Any) -> LayerNorms:
    return LayerNorms(tuple([name for name, _ in named]), device.copy(norms))
