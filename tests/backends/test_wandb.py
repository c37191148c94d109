"""W&B's real SDK against the stand-in: losses, exits, and which W&B run gets the rows."""

import io
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import processes, stores
from support.commands import sync
from support.processes import expect, only_run, script, started, until, write_script
from support.servers import WandBStandIn

import unilog
from unilog.backends import RunInfo, StartOver, WandB
from unilog.backends.wandb.account import CannotAskError, RemoteRun
from unilog.backends.wandb.printed import Printed
from unilog.backends.wandb.rows import LastRow, Row
from unilog.backends.wandb.session import init_run
from unilog.backends.wandb.target import choose

KEY = "0123456789abcdef" * 2 + "secret42"


class Service(WandBStandIn):
    """`refusal(path, body)` may return a status to answer with."""

    def __init__(self):
        super().__init__()
        self.refusal = lambda path, body: None

    def answer(self, request, body):
        if status := self.refusal(request.path, body):
            return status, b'{"errors": [{"message": "no"}]}'
        return super().answer(request, body)

    def backend(self, **options):
        return WandB(every=1, settings={"base_url": self.url, "api_key": KEY, **options.pop("settings", {})}, **options)

    def curve(self, id):
        return self.scalars(id).get("train/x")


@pytest.fixture
def service():
    with Service() as server:
        yield server


@pytest.fixture
def synced(service, monkeypatch):
    """Runs `unilog sync` on a folder, in this process, and returns whether all was delivered."""

    def run(folder):
        with monkeypatch.context() as patch:
            patch.setenv("WANDB_BASE_URL", service.url)
            patch.setenv("WANDB_API_KEY", KEY)
            return sync([folder], [], None, 30)

    return run


def train(run, steps, offset=0):
    for _ in range(steps):
        run.log({"x": run.step + 1 + offset})


def line(steps, offset=0):
    return [(step, step + offset) for step in range(1, steps + 1)]


def picture(shade):
    return unilog.Image(np.full((4, 4, 3), shade, "uint8"))


def uploaders(process=None):
    found = []
    for child in psutil.Process(process).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [child] * (child.name() == "wandb-core")
    return found


def test_every_kind_arrives_with_what_was_printed_and_the_key_stays_out_of_the_folder(service):
    Path("notes.txt").write_text("some notes")
    Path("export").mkdir()
    Path("export/weights.bin").write_text("weights")
    backend = service.backend()
    code = f"""
        import sys, unilog, numpy
        with unilog.start(unilog.backends.WandB(settings={backend.settings!r}), id="a", capture="output") as run:
            print("epoch 1 begins \\u2588", file=sys.stderr)
            image = unilog.Image(numpy.zeros((4, 4), "uint8"))
            files = {{"f": unilog.File("notes.txt"), "export": unilog.Artifact("export")}}
            run.log({{"x": 1, "i": image, "t": unilog.Table([{{"a": 1}}]), **files}})
    """
    done = script(code, "--api-key", KEY, env={"WANDB_MODE": "online", "PYTHONIOENCODING": "cp1252"})
    (row,) = (row for row in service.history["a"].values() if "output" not in row)
    assert service.files[f"a/{row['train/i']['path']}"].startswith(b"\x89PNG")
    assert service.files["artifacts/notes.txt"] == b"some notes" and "artifacts/train/t.table.json" in service.files
    assert service.files["artifacts/weights.bin"] == b"weights" and row["train/export"] == "export"
    assert "epoch 1 begins \u2588" in service.output["a"] and service.exit_codes == {"a": 0}
    assert KEY not in done.stdout + done.stderr
    assert not [path for path in only_run().rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


@pytest.mark.parametrize("compat", [False, True])
def test_by_default_only_the_stand_in_for_wandb_sends_what_is_printed(compat):
    start = "wandb.init()" if compat else "unilog.start('wandb')"
    script(f"import unilog\nfrom unilog.compat import wandb\nwith {start}: print('patient 4711 has a fever')")
    sent = b"".join(path.read_bytes() for path in only_run().glob("wandb/*run-*/*.wandb"))
    assert sent and (b"patient 4711" in sent) == compat


def test_a_token_in_the_git_remote_does_not_reach_the_sdk(monkeypatch, tmp_path):
    import wandb

    subprocess.run(["git", "init", "-q"], check=True)
    subprocess.run(["git", "remote", "add", "origin", "https://tok3n:x-oauth-basic@git.invalid/a.git"], check=True)
    monkeypatch.setattr(wandb, "init", lambda settings, **_: settings.git_remote_url)
    assert init_run({"dir": tmp_path, "settings": {"x_disable_machine_info": False}}) == "https://git.invalid/a.git"
    assert init_run({"dir": tmp_path, "settings": {"disable_git": True, "x_disable_machine_info": False}}) is None


def test_printed_text_is_masked_by_whole_lines_without_its_colours(monkeypatch):
    out, err = io.StringIO(), io.StringIO()
    monkeypatch.setattr(sys, "stdout", out)
    monkeypatch.setattr(sys, "stderr", err)
    printed = Printed()
    writes = [
        (out, "{\x1b[32m'api_key'\x1b["), (err, "10%\r"), (err, "20%\r30%\n"), (out, "0m: \x1b[32m'Zq81"),
        (out, "mTw04'\x1b[0m}\n"), (out, "-----BEGIN PRIVATE KEY-----\n"), (out, "MIIEvQ\n"),
        (out, "-----END PRIVATE KEY-----\npassword="), (out, "hunter2"),
    ]  # fmt: skip
    taken = "".join(stream.write(text) and printed.take() for stream, text in writes) + printed.take(to_the_end=True)
    key = "-----BEGIN PRIVATE KEY-----***-----END PRIVATE KEY-----"
    assert taken.splitlines() == ["10%", "20%", "30%", "{'api_key': '***'}", key, "password=***"]


def test_a_picture_that_the_sdk_gave_up_on_is_sent_again_and_a_long_row_is_split(service):
    refusals = [503, 503]
    service.refusal = lambda path, body: "/media/" in path and refusals and refusals.pop()
    limits = {"x_file_transfer_retry_max": 1, "x_file_transfer_retry_wait_min_seconds": 0.05}
    with unilog.start(service.backend(settings={**limits, "x_file_stream_max_line_bytes": 9_000}), id="a") as run:
        run.log({"x": 1, "picture": picture(0), "a": "a " * 2_500, "b": "b " * 2_500, "c": "c " * 9_000})
    values = {key: value for row in service.history["a"].values() for key, value in row.items()}
    assert service.curve("a") == line(1) and f"a/{values['train/picture']['path']}" in service.files and not refusals
    assert (values["train/a"], values["train/b"]) == ("a " * 2_500, "b " * 2_500) and "[cut from" in values["train/c"]


def test_a_file_that_a_joined_run_refuses_is_reported(service):
    service.refusal = lambda path, body: b"createArtifact" in body and 400
    code = """
        import unilog, wandb
        wandb.init(id="theirs")
        with unilog.start(unilog.backends.WandB(join=True)) as run:
            run.log({"x": 1, "notes": unilog.File(b"notes", "notes.txt")})
    """
    said = script(code, env=service.environment).stderr
    assert "refused a file" in said and "unilog sync" in said


def test_a_server_that_the_script_named_is_synced_to_once_it_is_trusted(service, monkeypatch, warnings):
    service.fault = 401
    with unilog.start(service.backend(), id="a") as run:
        train(run, 1)
    service.fault = None
    assert warnings()[-1].endswith(f"--trust {service.url}")
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    assert not sync([run.dir], [], None, 30) and not service.runs
    assert sync([run.dir], [], None, 30, trusted=[service.url]) and service.curve("a") == line(1)


def test_rows_that_were_refused_once_are_sent_again_and_arrive_once(service, warnings):
    refused = threading.Event()

    def refuse_once(path, body):
        if b"wandb-history" in body and service.curve("a") and not refused.is_set():
            refused.set()
            return 400
        return None

    service.refusal = refuse_once
    with unilog.start(service.backend(settings={"x_file_stream_transmit_interval": 1}), id="a") as run:
        train(run, 5)
        run.flush()
        until(lambda: service.curve("a"))
        train(run, 5)
        run.flush()
        until(lambda: len(service.curve("a")) >= 10)
        train(run, 5)
    assert service.curve("a") == line(15) and service.exit_codes == {"a": 0}
    (warning,) = warnings()
    assert "refused rows: 400" in warning


def test_rows_that_are_always_refused_stay_unsent_until_a_sync(service, synced, warnings):
    service.refusal = lambda path, body: b"wandb-history" in body and 400
    with unilog.start(service.backend(), id="a", timeout=1e6) as run:
        train(run, 5)
    assert sum("cannot go on: it refused rows" in warning for warning in warnings()) == 1
    service.refusal = lambda path, body: None
    assert synced(run.dir) and service.curve("a") == line(5)


@pytest.mark.slow
def test_stuck_storage_holds_up_neither_scalars_nor_exit_and_a_sync_fills_in_the_media(service, synced, warnings):
    before = uploaders()
    service.refusal = lambda path, body: path.startswith("/upload") and 503
    with unilog.start(service.backend(), id="a", timeout=3, dir="runs [1]") as run:
        for step in range(1, 41):  # more tables than the SDK saves at once
            run.log({"x": step, "picture": picture(step), "table": unilog.Table([{"a": step}])})
        run.flush()
        until(lambda: service.curve("a") == line(40))
    assert "unilog sync" in warnings()[-1] and uploaders() == before
    service.refusal = lambda path, body: None
    assert synced(run.dir) and service.curve("a") == line(40)
    paths = [row["train/picture"]["path"] for row in service.history["a"].values() if "train/picture" in row]
    assert len(paths) == 40 and all(f"a/{path}" in service.files for path in paths)
    assert {row["step"] for row in service.history["a"].values() if "train/table" in row} == set(range(1, 41))
    assert "artifacts/train/table.table.json" in service.files


def test_close_waits_past_the_timeout_for_uploads_that_advance(service, warnings):
    one_at_a_time = threading.Lock()
    closing = threading.Event()

    def slowly(path, body):
        if "/media/" in path:
            with one_at_a_time:
                closing.wait(60)
                time.sleep(0.5)

    service.refusal = slowly
    with unilog.start(service.backend(), id="a", timeout=4) as run:
        for step in range(12):
            run.log({"x": step, "picture": picture(step)})
        run.flush()
        until(lambda: service.curve("a"))
        closing.set()
    assert sum("/media/" in name for name in service.files) == 12 and not warnings()


@pytest.mark.parametrize(("status", "words"), [(409, "was deleted"), (403, "Check its entity")])
def test_a_run_that_wandb_will_never_create_is_named_once_and_not_awaited(status, words, service, warnings):
    service.refusal = lambda path, body: b"upsertBucket" in body and status
    with unilog.start(service.backend(), id="a", timeout=1e6) as run:
        train(run, 1)
    assert words in warnings()[0] and not any("is failing" in warning for warning in warnings())


def test_bad_settings_are_refused_at_the_start_without_their_values():
    with pytest.raises(ValueError, match="W&B refuses its settings") as raised:
        unilog.start(WandB(resume="must", fork_from="other?_step=3", settings={"api_key": KEY}))
    assert KEY[:8] not in str(raised.value)


def test_an_uploader_that_is_killed_is_started_again(service):
    before = uploaders()
    with unilog.start(service.backend(), id="a") as run:
        train(run, 5)
        run.flush()
        (uploader,) = set(uploaders()) - set(before)
        uploader.kill()
        train(run, 5)
    assert service.curve("a") == line(10) and service.exit_codes == {"a": 0}


def test_a_killed_trainer_leaves_no_process_although_wandb_does_not_answer(service):
    asked = threading.Event()
    service.refusal = lambda path, body: b"upsertBucket" in body and not asked.set() and 503
    code = "import unilog; unilog.start('wandb').log({'x': 1}); print('started'); input()"
    with started(write_script(code), env=service.environment) as trainer:
        expect(trainer, "started")
        assert asked.wait(60) and uploaders(trainer.pid)
        family = psutil.Process(trainer.pid).children(recursive=True)

    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    until(lambda: not any(map(is_alive, family)), 20)


def test_the_users_own_init_neither_gets_nor_ends_our_run():
    script("""
        import unilog, wandb
        with unilog.start("wandb", id="ours") as run:
            run.log({"x": 1})
            run.flush()
            assert wandb.init(id="mine", mode="offline").id == "mine"
            wandb.init(mode="offline", reinit="finish_previous")  # the default in a notebook
            wandb.teardown()
            run.log({"x": 2})
    """)
    assert stores.wandb_scalars(only_run())["train/x"] == line(2)


def test_a_joined_run_that_lost_rows_is_completed_in_its_own_project_and_a_fork_keeps_out(service, synced):
    code = """
        import time, unilog, wandb
        from unilog.backends import WandB
        theirs = wandb.init(id="theirs", project="elsewhere", settings={"x_file_stream_transmit_interval": 1})
        with unilog.start(WandB(join=True), id="a") as run:
            run.log({"x": 1})
            run.flush()
            while "fatal error" not in open(theirs.settings.log_internal).read():
                time.sleep(0.05)
        with unilog.start(WandB(join=True), id="fork", dir="forks", tags={"parent": "a"}) as run:
            run.log({"x": 101})
    """
    service.refusal = lambda path, body: "/theirs/" in path and b"wandb-history" in body and 400
    assert "unilog sync" in script(code, env=service.environment).stderr
    service.refusal = lambda path, body: None
    assert synced(only_run()) and service.runs["theirs"]["project"] == "elsewhere"
    assert service.curve("theirs") == line(1) and service.curve("fork") == line(1, offset=100)


def test_a_resumed_offline_run_says_how_to_upload_it(capsys):
    for resumed in (False, True):
        with unilog.start("wandb", id="a") as run:
            train(run, 1)
        assert ("`wandb sync` keeps only the last" in capsys.readouterr().err) == resumed


def test_a_new_run_keeps_out_of_an_old_one_of_its_id_and_finds_its_own_again(service, synced):
    with unilog.start(service.backend(), id="a") as old:
        train(old, 3)
    shutil.rmtree(old.dir)
    with unilog.start(service.backend(), id="a") as new:
        train(new, 2, offset=100)
    (other,) = set(service.runs) - {"a"}
    shutil.rmtree(new.dir / "delivery")
    assert synced(new.dir) and set(service.runs) == {"a", other}
    assert service.curve("a") == line(3) and service.curve(other) == line(2, offset=100)


def test_a_passing_refusal_at_the_start_does_not_change_the_runs_id(service):
    service.fault = 400
    with unilog.start(service.backend(), id="a") as run:
        run.log({"x": 1})
        until(lambda: service.faulted > 1)
        service.fault = None
    assert list(service.runs) == ["a"] and service.scalars("a")["train/x"] == [(1, 1)]


def test_a_discarded_run_leaves_its_id_to_the_next(service, tmp_path):
    info = RunInfo("a", "a", tmp_path.name, tmp_path, start_time=1.0)
    backend = service.backend(project="p").for_run(None, None)
    backend.enter(info, lambda: None)
    backend.open(info)
    backend.discard()
    backend.abandon()
    with unilog.start(service.backend(project="p"), id="a") as run:
        train(run, 2)
    assert list(service.runs) == ["a"] and service.curve("a") == line(2)


def test_tags_follow_the_run_and_those_added_in_wandb_stay(service):
    with unilog.start(service.backend(tags=["mine"]), id="a", tags={"group": "folds", "stage": "one"}) as run:
        train(run, 1)
    assert service.runs["a"]["groupName"] == "folds"
    service.runs["a"]["tags"].append("best")
    with unilog.start(service.backend(tags=["mine"]), id="a", tags={"stage": "two"}) as run:
        train(run, 1)
    tags = set(service.runs["a"]["tags"])
    assert {"mine", "best", "stage=two"} <= tags and "stage=one" not in tags


def test_a_changed_tag_reaches_an_open_run(service, tmp_path):
    info = RunInfo("a", "a", "p", tmp_path, {"stage": "one"}, start_time=1.0)
    backend = service.backend().for_run(None, None)
    backend.enter(info, lambda: None)
    backend.open(info)
    info.tags = {"stage": "two", "pruned": "", "command": "python train.py " + "-v " * 30}
    backend.update(info)
    backend.close("finished")
    backend.abandon()
    assert service.runs["a"]["tags"][:2] == ["stage=two", "pruned"]
    assert service.runs["a"]["notes"] == f"command={info.tags['command']}"


OURS = RemoteRun(5, LastRow(9, 150.0), start_time=100.0)
ANOTHER = RemoteRun(5, LastRow(9, 50.0), start_time=10.0)
THE_USERS = RemoteRun(5)


@pytest.mark.parametrize(
    ("found", "given", "continued"),
    [
        (None, {}, True),
        (OURS, {}, True),
        (OURS, {"tags": {"parent": "p"}}, True),
        (RemoteRun(), {}, True),
        (RemoteRun(5, LastRow(9, 150.0)), {}, True),  # sent before runs had a start time
        (RemoteRun(5, LastRow(9, 50.0)), {}, False),
        (RemoteRun(5, LastRow(9, 50.0)), {"state": {"opened": True}}, True),
        (RemoteRun(start_time=10.0), {}, False),
        (ANOTHER, {}, False),
        (ANOTHER, {"adopted": True}, True),
        (ANOTHER, {"named": "a"}, False),
        (ANOTHER, {"named": "a", "resume": True}, True),
        (ANOTHER, {"named": "a", "resume": True, "tags": {"parent": "p"}}, False),
        (THE_USERS, {}, False),
        (THE_USERS, {"named": "a"}, True),
        (THE_USERS, {"named": "a", "tags": {"parent": "p"}}, False),
        (CannotAskError(), {}, False),
        (CannotAskError(), {"adopted": True}, True),
        (CannotAskError(), {"state": {"id": "a"}}, True),
    ],
)
def test_which_wandb_run_is_continued(found, given, continued):
    def look_up(id):
        if isinstance(found, Exception):
            raise found
        return found if id == "a" else None

    fields = {key: value for key, value in given.items() if key not in ("named", "resume")}
    info = RunInfo("a", "a", "p", Path(), start_time=100.0, **fields)
    assert (choose(info, given.get("named"), given.get("resume", False), look_up).id == "a") == continued


def test_a_run_that_was_begun_under_a_guessed_id_is_found_without_its_cursor():
    def refuse(id):
        raise CannotAskError

    info = RunInfo("a", "a", "p", Path(), start_time=100.0)
    guessed = choose(info, None, False, refuse).id
    assert choose(info, None, False, {guessed: OURS}.get).id == guessed != "a"


@pytest.mark.parametrize(("named", "found"), [("b", OURS), (None, None)])
def test_a_run_that_is_gone_or_given_another_id_is_sent_whole(named, found):
    with pytest.raises(StartOver):
        choose(RunInfo("a", "a", "p", Path(), state={"id": "a", "opened": True}), named, False, lambda id: found)


def test_rows_logged_after_the_journal_lost_its_tail_do_not_pass_for_sent():
    mark = LastRow.of({"_unilog": 900, "_timestamp": 40.0, "_unilog_time": 50.0})
    assert mark.covers(Row(1, 50.0, 800, {}))
    assert not mark.covers(Row(1, 60.0, 800, {})) and not mark.covers(Row(1, 45.0, 901, {}))


def test_the_trainer_imports_no_sdk_and_finds_the_settings_that_the_sdk_would():
    Path("wandb").mkdir()
    Path("wandb/settings").write_text("[default]\nentity = team\nproject = from-file\n")
    Path("netrc").write_text(f"machine 127.0.0.1:9 login user password {KEY}")
    code = """
        import sys, unilog
        from unilog.backends.wandb.account import Account

        with unilog.start(["wandb", "mlflow"], capture=["output"]) as run:
            run.log({"loss": 1.0})
        assert not {"wandb", "mlflow"} & set(sys.modules)

        ours = Account.load({})
        import wandb
        theirs = wandb.setup().settings
        for name in ("mode", "base_url", "entity", "project", "run_name", "run_tags"):
            assert getattr(ours.settings, name) == getattr(theirs, name), name
        print(ours.key)
        """
    variables = {
        "WANDB_MODE": "offline",
        "WANDB_PROJECT": "p",
        "WANDB_NAME": "n",
        "WANDB_TAGS": "a,b",
        "NETRC": "netrc",
    }
    assert processes.script(code, env=variables).stdout.strip() == KEY


def test_the_sdk_leaves_no_copy_of_a_table_in_the_temporary_folder():
    with tempfile.TemporaryDirectory() as folder:  # a short path, since the SDK puts a socket there
        code = "import unilog; unilog.start('wandb').log({'answers': unilog.Table([[1, 2]], ['a', 'b'])})"
        script(code, env={"TMPDIR": folder})
        assert list(only_run().glob("wandb/*/files/media/table/**/*.json"))
        assert not any(path.is_file() for path in Path(folder).rglob("*"))
