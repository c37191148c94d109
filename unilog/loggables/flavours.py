"""Saves a model in MLflow's format, by the flavour for its framework. No tracking server is involved."""

from __future__ import annotations

import copy
import functools
import importlib
import importlib.metadata
import importlib.util
import inspect
import itertools
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from unilog.loggables import device

# By the package that one of a model's classes comes from. The first that fits counts: most build on a later one.
_FLAVOURS = {
    "xgboost": "xgboost",
    "lightgbm": "lightgbm",
    "keras": "keras",
    "transformers": "transformers",
    "torch": "pytorch",
    "sklearn": "sklearn",
}
# The newer formats refuse models with classes of the user's, or need to trace them.
_FORMATS = {"pytorch": "pickle", "sklearn": "cloudpickle", "lightgbm": "cloudpickle"}


def saver(model: Any, example: object) -> Callable[[Path], None]:
    """What saves the model to a new folder. Raises if no flavour knows it."""
    main = model.get("model") if isinstance(model, Mapping) else _unwrapped(model)
    packages = {kind.__module__.partition(".")[0] for kind in type(main).__mro__}
    flavour = next((flavour for package, flavour in _FLAVOURS.items() if package in packages), None)
    if flavour is None or device.is_torch(main) or (isinstance(model, Mapping) and flavour != "transformers"):
        raise ValueError(
            f"none of MLflow's flavours knows a {type(model).__name__}; give a model of torch, Keras, scikit-learn, "
            "XGBoost, LightGBM or Transformers, or save it yourself and give the path"
        )
    return functools.partial(_save, flavour, model if isinstance(model, Mapping) else main, example)


def _unwrapped(model: Any) -> Any:
    """Without what DDP, ``torch.compile`` and Fabric have put around it."""
    while type(model).__name__ in ("DistributedDataParallel", "DataParallel", "OptimizedModule", "_FabricModule"):
        model = model._orig_mod if type(model).__name__ == "OptimizedModule" else model.module  # noqa: SLF001
    return model


def _save(flavour: str, model: Any, example: object, path: Path) -> None:
    if importlib.util.find_spec("mlflow") is None:
        raise ValueError("MLflow saves the model, whichever tracker gets it. Run: pip install mlflow")
    if flavour == "transformers" and isinstance(model, sys.modules["torch"].nn.Module):
        flavour, model = _with_tokenizer(model)
    elif flavour == "pytorch":
        model = _for_inference(model)
    module = importlib.import_module(f"mlflow.{flavour}")
    options: dict[str, object] = {"input_example": _on_host(example)}
    if flavour in _FORMATS and "serialization_format" in inspect.signature(module.save_model).parameters:
        options["serialization_format"] = _FORMATS[flavour]
    options["pip_requirements"] = _requirements(flavour, module)
    if flavour == "keras" and example is not None:  # the others infer it themselves
        options["signature"] = sys.modules["mlflow"].models.infer_signature(options["input_example"])
    if (torch := sys.modules.get("torch")) is None:
        module.save_model(model, str(path), **options)
        return
    with torch.random.fork_rng(devices=[]):  # MLflow runs the model on the example
        module.save_model(model, str(path), **options)


def _requirements(flavour: str, module: Any) -> list[str]:
    """The flavour's own. Left to find them, MLflow would load the model in another process, while training waits."""
    if flavour == "transformers":  # its own list has torchvision, and fails where that is missing
        return [f"{name}=={importlib.metadata.version(name).partition('+')[0]}" for name in ("transformers", "torch")]
    if flavour == "keras":
        return list(importlib.import_module("mlflow.keras.save").get_default_pip_requirements())
    if flavour in ("sklearn", "lightgbm"):
        return list(module.get_default_pip_requirements(include_cloudpickle=True))
    return list(module.get_default_pip_requirements())


def _for_inference(module: Any) -> Any:
    """A copy of a torch module on the host, in evaluation mode. It takes no memory on the device."""
    torch = sys.modules["torch"]
    copies = {}
    for tensor in itertools.chain(module.parameters(), module.buffers()):
        host = device.unwrap(tensor, whole=True).to("cpu", copy=True)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        copies[id(tensor)] = torch.nn.Parameter(host, tensor.requires_grad) if is_parameter else host
    return copy.deepcopy(module, copies).eval()


def _with_tokenizer(model: Any) -> tuple[str, Any]:
    """The flavour for Transformers saves pipelines. A bare model with no tokenizer at hand is saved as torch's."""
    transformers = sys.modules["transformers"]
    model = _for_inference(model)
    with suppress(OSError, ValueError):
        if model.name_or_path and model.main_input_name == "input_ids":
            tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path, local_files_only=True)
            if len(tokenizer) > len(tokenizer.all_special_ids):  # it makes an empty one where it finds no files
                return "transformers", transformers.pipeline(_task_of(model), model, tokenizer=tokenizer, device="cpu")
    model.register_forward_hook(lambda module, inputs, outputs: outputs[0])  # MLflow serves only a tensor
    return "pytorch", model


def _task_of(model: Any) -> str:
    endings = {
        "ForSequenceClassification": "text-classification",
        "ForTokenClassification": "token-classification",
        "ForMaskedLM": "fill-mask",
        "ForCausalLM": "text-generation",
        "LMHeadModel": "text-generation",
    }
    for ending, task in endings.items():
        if type(model).__name__.endswith(ending):
            return task
    raise ValueError(f"no pipeline serves a {type(model).__name__}")


def _on_host(example: Any) -> object:
    if isinstance(example, Mapping):
        return {name: _on_host(one) for name, one in example.items()}
    if device.is_torch(example) or device.is_jax(example):
        return device.to_numpy(device.unwrap(example, whole=True))
    return example
