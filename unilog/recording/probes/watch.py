"""Histograms of one model's weights, gradients and activations."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from unilog.journal.names import matches
from unilog.loggables import Histogram, device
from unilog.loggables.histograms.kind import histograms_of
from unilog.loggables.shares import Share, Shared, is_copy, is_dtensor, ranks_of
from unilog.recording.probes import traces
from unilog.recording.probes.rates import Optimizer, parameters_of
from unilog.recording.probes.subjects import subject_of
from unilog.recording.probes.updates import unless_compiling
from unilog.util.notices import Notices
from unilog.util.text import lowered, suggest

WHAT = ("weights", "gradients", "activations")
NORM = "gradients/global_norm"


def _parse_what(what: str | Iterable[str]) -> set[str]:
    wanted: set[str] = set()
    for word in map(lowered, what.split(",") if isinstance(what, str) else what):
        known = {"parameters": "weights", "params": "weights", "grads": "gradients"}.get(word, word)
        if known not in (*WHAT, "all"):
            raise ValueError(f"watch takes {', '.join(WHAT)}, not {word!r}.{suggest(str(word), WHAT)}")
        wanted |= set(WHAT) if known == "all" else {known}
    return wanted


@dataclass(frozen=True)
class WatchSettings:
    what: frozenset[str]
    every: int
    include: tuple[str, ...]

    @classmethod
    def checked(
        cls, what: str | Iterable[str] = ("weights", "gradients"), every: object = 100,
        include: str | Iterable[str] | None = None,
    ) -> WatchSettings:  # fmt: skip
        globs = (include,) if isinstance(include, str) else tuple(include or ())
        return cls(frozenset(_parse_what(what)), traces.steps(every), globs)


class Watch:
    """Gathers a due step's values in `found`. Where a layer runs twice in one step, the later pass counts."""

    def __init__(self, model: object, settings: WatchSettings, notices: Notices, rank: Callable[[], int]) -> None:
        self.subject = subject_of(model)
        self.what = set(settings.what)
        self.every = settings.every
        self.include = settings.include
        self.found: dict[str, object] = {}
        self._notices = notices
        self._rank = rank
        self._norm: GlobalNorm | None = None
        self._has_seen_gradients = False
        self._due_steps = 0
        self._unhook: Callable[[], None] | None = None
        self.drop_unavailable()

    def drop_unavailable(self) -> None:
        for what in sorted(self.what):
            if reason := self.subject.lacks(what):
                self._notices.warn(("watch", what), f"watch cannot show {what}: {reason}.")
                self.what.remove(what)

    def runs_here(self) -> bool:
        """Rank 0 shows the model. The others only give their part of a sharded model's norm."""
        return self._rank() == 0 or ("gradients" in self.what and self.subject.is_sharded())

    def _wanted(self, series: str) -> bool:
        return not self.include or any(
            matches(series, glob) or matches(series, f"{glob}[./]*") for glob in self.include
        )

    def read_weights(self) -> None:
        if "weights" in self.what and self._rank() == 0:
            self._bin((f"weights/{name}", value) for name, value in self.subject.weights())

    def _bin(self, named: Iterable[tuple[str, object]]) -> None:
        self.found.update(histograms_of((series, value) for series, value in named if self._wanted(series)))

    def read_gradients(self, optimizer: Optimizer | None = None) -> None:
        if "gradients" not in self.what:
            return
        rank = self._rank()
        self._norm = self._norm or GlobalNorm(rank)
        gradients = self._gradients(optimizer, self._norm)
        self._bin((series, gradient) for series, gradient in gradients if rank == 0)
        if self.subject.hides_shards():
            message = f"watch leaves out {NORM}: under FullyShardedDataParallel it would cover one shard."
            self._notices.warn(("watch", NORM), f"{message} Log what the model's clip_grad_norm_ returns.")
        elif (norm := self._norm.result()) is not None:
            self.found[NORM] = norm

    def _gradients(self, optimizer: Optimizer | None, norm: GlobalNorm) -> Iterator[tuple[str, object]]:
        """One at a time, since unscaling makes a copy. Each is added to `norm`."""
        updated = None if optimizer is None else parameters_of(optimizer)
        scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales inside its kernel
        for name, parameter in self.subject.weights():
            stored = parameter.grad
            if stored is None or not (updated is None or id(parameter) in updated):
                continue
            gradient = device.unwrap(stored)
            gradient = gradient if scale is None else gradient / scale.to(gradient.device)
            norm.add(name, stored, gradient)
            self._has_seen_gradients = True
            yield f"gradients/{name}", gradient

    def expect_gradients(self, by_now: bool) -> None:
        """A due step is over. Unless they were due `by_now`, its gradients may still come, until the next one."""
        self._due_steps += 1
        if "gradients" in self.what and not self._has_seen_gradients and (by_now or self._due_steps > 1):
            self._notices.warn(
                ("watch", "no gradients"),
                "watch has found no gradients: the model's parameters have none when an optimizer updates them. "
                "Perhaps it updates copies, such as fp32 master weights. Log those gradients with a trace, or watch "
                "only what='weights'.",
            )

    def arm(self) -> None:
        """Catch activations until `disarm`."""
        if "activations" not in self.what or self._unhook is not None or self._rank() > 0:
            return
        self.drop_unavailable()
        torch = sys.modules["torch"]
        root = self.subject.model
        layers = {id(layer): f"activations/{name}" for name, layer in self.subject.layers()}
        layers = {key: series for key, series in layers.items() if self._wanted(series)}

        def catch(layer: object, inputs: object, output: Any) -> None:
            if id(layer) in layers and (root.training or torch.is_grad_enabled()):  # else it is validation
                while isinstance(output, tuple | list | Mapping) and output:
                    output = next(iter(output.values() if isinstance(output, Mapping) else output))
                if device.is_torch(output) and not output.is_meta:
                    self.found[layers[id(layer)]] = Histogram(output)

        if "activations" in self.what:
            self._unhook = torch.nn.modules.module.register_module_forward_hook(unless_compiling(catch)).remove

    def disarm(self) -> None:
        if self._unhook is not None:
            self._unhook()
            self._unhook = None

    def take(self) -> dict[str, object]:
        found = self.found
        self.found = {}
        self._norm = None
        return found


class GlobalNorm:
    """The L2 norm of the gradients of rank 0's model: its plain parameters, and each shard of its DTensors once."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._norms: dict[str, Any] = {}
        self._holders = {0}
        self._meshes: dict[object, list[int]] = {}

    def add(self, name: str, gradient: Any, local: Any) -> None:
        """`local` is the part of `gradient` that lies here, unscaled."""
        torch = sys.modules["torch"]
        stored = local.coalesce().values() if local.is_sparse else local
        counted = stored if self._counts_here(gradient) else stored.new_zeros(1)
        self._norms[name] = torch.linalg.vector_norm(counted, dtype=torch.promote_types(stored.dtype, torch.float32))

    def _counts_here(self, gradient: Any) -> bool:
        if not is_dtensor(gradient):
            return self._rank == 0
        mesh = gradient.device_mesh
        if mesh not in self._meshes:
            self._meshes[mesh] = ranks_of(mesh)
        if 0 not in self._meshes[mesh]:  # a replica of the model, as under DDP around tensor parallelism
            return False
        self._holders.update(self._meshes[mesh])
        return not is_copy(gradient)

    def result(self) -> object:
        """The norm, or this rank's term of it, or None."""
        if not self._norms or self._rank not in self._holders:
            return None
        torch = sys.modules["torch"]
        first = next(iter(self._norms.values()))
        norm = torch.linalg.vector_norm(torch.stack([one.to(first) for one in self._norms.values()]))
        return norm if len(self._holders) == 1 else Shared(norm, Share(0, len(self._holders), power=2))
