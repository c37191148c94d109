"""Values that several ranks hold: DTensors and FSDP2 on gloo, and JAX arrays on several processes."""

from contextlib import ExitStack
from pathlib import Path

import pytest
from support.known import assert_curves, curves
from support.processes import TESTS, only_run, python, started
from support.servers import free_port

import unilog


def curves_of(project):
    (folder,) = Path("runs", project).iterdir()
    return curves(folder)


@pytest.mark.parametrize(
    ("size", "meshes"), [(2, ["2", "2x1"]), pytest.param(4, ["4", "2x2"], marks=pytest.mark.cluster)]
)
@pytest.mark.slow
def test_fsdp2_gives_the_global_norm_and_dtensors_their_whole_value(size, meshes):
    pytest.importorskip("torch", "2.7")  # before that, FSDP2 does not run on CPUs
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    done = python(*torchrun, f"--nproc-per-node={size}", TESTS / "support" / "ranks_sharded.py", *meshes)
    assert "unilog:" not in done.stderr
    for mesh in meshes:
        for project, phase in ((f"after-{mesh}", "train"), (f"first-{mesh}", "val")):
            found = curves_of(project)
            true = found[f"{phase}/true"]
            assert_curves(found, {"gradients/global_norm": true[1::2], f"{phase}/by_torch": true})
        wanted = {"train/sum": [(1, 10)], "train/mean": [(1, 2.5)], "train/norm": [(1, 30**0.5)]}
        wanted |= {"train/global_tokens": [(2, 8)], "train/summed_tokens": [(2, 10)], "train/sum/max": [(1, 10)]}
        assert_curves(curves_of(f"values-{mesh}"), {**wanted, "train/own_tokens": [(2, 8 * size)]})


JAX_PROCESS = """
import sys, numpy as np, unilog

rank, address = int(sys.argv[1]), sys.argv[2]
run = unilog.start("csv", reduce={"*tokens": "sum"})  # before JAX's exit hook, and left to ours

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate")
everywhere = NamedSharding(Mesh(np.array(jax.devices()), ["data"]), PartitionSpec())
replicated = jax.make_array_from_callback((), everywhere, lambda index: np.float32(8))
for step in range(1, 31):
    loss = jax.numpy.float32(step + [-2, 3][rank])
    run.log({"loss": loss, "global_tokens": replicated, "own_tokens": 8}, weight=[3, 2][rank])
    if step == 20 and rank == 0:
        run.state_dict()
        assert unilog.read(run.dir).scalars("train/loss")[-1] == (20, 20)
print(run.id)
if sys.argv[3] == "shutdown":
    jax.distributed.shutdown()
"""


@pytest.mark.parametrize("ending", ["exit", pytest.param("shutdown", marks=pytest.mark.slow)])
def test_jax_processes_make_one_run(ending):
    address = f"127.0.0.1:{free_port()}"
    with ExitStack() as stack:
        processes = [stack.enter_context(started("-c", JAX_PROCESS, rank, address, ending)) for rank in (0, 1)]
        said = [process.communicate(timeout=200) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], "".join(errors for _, errors in said)
    assert [output.split()[-1] for output, _ in said] == [only_run().name] * 2
    steps = range(1, 31)
    wanted = {"train/global_tokens": [(step, 8) for step in steps], "train/own_tokens": [(step, 16) for step in steps]}
    assert_curves(curves(only_run()), {**wanted, "train/loss": [(step, step) for step in steps]})
    assert unilog.read(only_run()).status == "finished"
