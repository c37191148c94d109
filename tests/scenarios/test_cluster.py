"""Two hosts with no shared disk under torchrun. Each is a network namespace with its own name and its own disk."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from support import stores
from support.processes import only_run, until, write_script

import unilog

pytestmark = pytest.mark.cluster

ADDRESSES = ("192.0.2.1", "192.0.2.2")  # of a link between the two namespaces, which reach nothing else
SAVED_AT = 10
STALLS_AT = 15
LAST = 30

TRAIN = f"""
    import json, os, sys, time
    from pathlib import Path
    import torch.distributed as dist
    import unilog

    run = unilog.start("csv", project="cluster", timeout=5)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    saved = Path("checkpoint.json")
    resumes = sys.argv[1] == "again"
    if resumes and rank == 0:  # only its host has the file
        run.load_state_dict(json.loads(saved.read_text()))
    dist.barrier()
    for step in range(run.step + 1, {LAST} + 1):
        dist.barrier()
        abandoned = step > {SAVED_AT} and not resumes
        run.log({{"x": step + [-1, 1][rank] + 1000 * abandoned}})
        if step == {SAVED_AT} and rank == 0:
            saved.write_text(json.dumps(run.state_dict()))
        if step == {STALLS_AT} and not resumes:
            Path("stalled").touch()
            while not Path("go").exists():
                time.sleep(0.05)
    Path("id").write_text(run.id)
    run.close()
    dist.destroy_process_group()
"""


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@pytest.fixture
def hosts():
    if not shutil.which("ip") or not shutil.which("unshare"):
        pytest.skip("ip and unshare are needed")
    names = [f"unilog-{os.getpid()}-{number}" for number in (0, 1)]
    try:
        try:
            for name in names:
                ip("netns", "add", name)
            ip("-n", names[0], "link", "add", "name", "eth0", "type", "veth", "peer", "name", "eth0", "netns", names[1])
            ip("netns", "exec", names[0], "unshare", "--uts", "--mount", "true")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces cannot be made here: {error.stderr.decode()}")
        for number, name in enumerate(names):
            ip("-n", name, "address", "add", f"{ADDRESSES[number]}/24", "dev", "eth0")
            ip("-n", name, "link", "set", "dev", "eth0", "up")
            ip("-n", name, "link", "set", "dev", "lo", "up")
            Path("disks", str(number)).mkdir(parents=True)
        Path("work").mkdir()
        Path("hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{a} node{n}\n" for n, a in enumerate(ADDRESSES)))
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@contextmanager
def job(hosts, attempt):
    """Both hosts work in the same path, but each sees only its own disk there."""
    script = write_script(TRAIN)
    nodes = []
    try:
        for number, host in enumerate(hosts):
            enter = (
                f"hostname node{number} && mount --bind hosts /etc/hosts && mount --bind disks/{number} work"
                ' && mount -t tmpfs none disks && cd work && exec "$@"'
            )
            command = ["ip", "netns", "exec", host, "unshare", "--uts", "--mount", "sh", "-c", enter, "sh"]
            command += [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={number}"]
            command += [f"--master-addr={ADDRESSES[0]}", f"--master-port={29500 + (attempt == 'again')}"]
            with open(f"{attempt}-{number}.log", "w") as log:
                environment = {**os.environ, "GLOO_SOCKET_IFNAME": "eth0"}
                nodes.append(psutil.Popen([*command, script, attempt], env=environment, stdout=log, stderr=log))
        yield nodes
    finally:
        for node in nodes:
            kill(node)


def kill(node):
    if node.poll() is None:
        processes = [node, *node.children(recursive=True)]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        node.wait()


def logs():
    return "\n".join(path.read_text() for path in sorted(Path().glob("*.log")))


@pytest.mark.parametrize("victim", [0, 1])
def test_a_job_goes_on_in_the_same_run_after_a_host_is_killed(hosts, victim):
    survivor = 1 - victim
    with job(hosts, "first") as nodes:
        until(lambda: len(list(Path("disks").glob("*/stalled"))) == 2 or nodes[0].poll() is not None, seconds=200)
        until(lambda: unilog.read(only_run("disks/0/runs")).step == STALLS_AT)
        kill(nodes[victim])
        Path("disks", str(survivor), "go").touch()
        assert nodes[survivor].wait(120) != 0, logs()
    folder = only_run("disks/0/runs")
    assert unilog.read(folder).scalars("train/x")[:SAVED_AT] == [(step, step) for step in range(1, SAVED_AT + 1)]

    with job(hosts, "again") as nodes:
        assert [node.wait(200) for node in nodes] == [0, 0], logs()
    history = unilog.read(only_run("disks/0/runs"))
    wanted = [(step, step) for step in range(1, LAST + 1)]
    assert history.scalars("train/x") == stores.csv_scalars(folder)["train/x"] == wanted
    assert [attempt.status for attempt in history.attempts] == [("killed", "failed")[victim], "finished"]
    assert [Path("disks", number, "id").read_text() for number in "01"] == [folder.name] * 2
    assert not Path("disks/1/runs").exists()
