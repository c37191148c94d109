"""Trackio, read back by its own reader."""

import io
import shutil

import numpy as np
import PIL.Image
import pytest
from support import stores
from support.commands import printed
from support.processes import script

import unilog
from unilog.backends import Trackio
from unilog.testing import BackendContract

pytest.importorskip("trackio", reason="it cannot be installed beside the oldest Transformers")


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACKIO_DIR", str(tmp_path / "store"))
    return tmp_path / "store"


def start(**options):
    return unilog.start(Trackio(process=False), **options)


class TestContract(BackendContract):
    def make(self, folder, **settings):
        return Trackio(process=False, **settings)

    def read_scalars(self, run):
        return stores.trackio_scalars("store", unilog.read(run.dir).name)

    def read_status(self, run):
        return stores.trackio_run("store", unilog.read(run.dir).name).config["_Status"]


def test_settings_tags_system_metrics_and_alerts_have_their_own_places(store):
    with start(name="a", group="folds", tags={"data": "v2"}, hparams={"optim": {"lr": 0.1}}) as run:
        run.log({"step": 7, "__step": 8, "system/cpu": 50}, phase=None)
        run.log({"config": unilog.HParams({"width": 3})})
        run.alert("look")
    stored = stores.trackio_run(store, "a")
    assert {"optim.lr": 0.1, "width": 3, "_Group": "folds", "tags.data": "v2"}.items() <= stored.config.items()
    assert stores.trackio_scalars(store, "a")["__step"] == [(1, 7)]
    assert stores.trackio_scalars(store, "a")["____step"] == [(1, 8)]
    assert 50 in [row.get("cpu") for row in stored.system]
    assert [alert["title"] for alert in stored.alerts] == ["look"]


def test_media_are_stored_as_trackio_itself_stores_them(store):
    import trackio

    with start(name="a") as run:
        run.log({"picture": unilog.Image(np.eye(2)), "bins": unilog.Histogram([1, 2, 2]), "note": "<b>a</b>"})
        run.log({"table": unilog.Table([[1, "x"]], ["n", "n"])})
    rows = {name: value for row in stores.trackio_run(store, "a").rows for name, value in row.items()}
    picture = (store / "media" / rows["train/picture"]["file_path"]).read_bytes()
    assert np.asarray(PIL.Image.open(io.BytesIO(picture))).tolist() == [[255, 0], [0, 255]]
    assert rows["train/bins"].keys() == trackio.Histogram([1, 2, 2])._to_dict().keys()
    assert sum(rows["train/bins"]["values"]) == 3
    assert rows["train/note"] == trackio.Markdown("```\n<b>a</b>\n```")._to_dict()
    assert rows["train/table"] == {"_type": trackio.Table.TYPE, "_value": [{"n": 1, "n_": "x"}]}


def test_projects_that_trackio_would_merge_or_refuse_stay_apart(store):
    projects = ["my.model", "mymodel", "../up", "big_system", "registry-x"]
    for number, project in enumerate(projects):
        with start(project=project, name=str(number), capture=()) as run:
            run.log({"loss": number})
    assert len({stores.trackio_run(store, str(number)).project for number in range(len(projects))}) == len(projects)


def test_a_new_run_with_an_old_id_is_another_run_but_a_checkpoint_continues_the_old(store):
    with start(id="job", name="old") as run:
        run.log({"loss": 1})
    shutil.rmtree(run.dir)
    with start(id="job", name="new") as run:
        run.log({"loss": 2})
        state = run.state_dict()
    shutil.rmtree(run.dir)
    with start() as run:
        run.load_state_dict(state)
        run.log({"loss": 3})
    assert stores.trackio_scalars(store, "old")["train/loss"] == [(1, 1)]
    assert stores.trackio_scalars(store, "new")["train/loss"] == [(1, 2), (2, 3)]
    with stores.trackio_storage(store) as storage:
        assert len(storage.get_run_records(stores.trackio_run(store, "new").project)) == 2


def test_sync_brings_tags_restores_a_deleted_store_and_follows_the_variable_only_if_asked(store, monkeypatch):
    with start(name="a") as run:
        run.log({"loss": 1})
    monkeypatch.setenv("TRACKIO_DIR", "other")
    printed("tag", "a", "note=good")
    printed("sync", "a")
    assert stores.trackio_run(store, "a").config["tags.note"] == "good"
    shutil.rmtree(store)
    printed("sync", "a")
    printed("sync", "a", "--to", "trackio")
    for folder in (store, "other"):
        assert stores.trackio_scalars(folder, "a")["train/loss"] == [(1, 1)]


def test_by_name_it_writes_to_the_usual_folder_from_a_helper(tmp_path):
    done = script(
        """
        import sys, unilog
        with unilog.start("trackio", project="p", name="a") as run:
            run.log({"loss": 1})
        assert "trackio" not in sys.modules
        """,
        env={"TRACKIO_DIR": "", "HF_HOME": str(tmp_path / "hub")},
    )
    assert stores.trackio_scalars(tmp_path / "hub" / "trackio", "a")["train/loss"] == [(1, 1)]
    assert ": trackio show --project=p" in done.stderr


def test_it_opens_no_connection_and_no_browser_whatever_the_variables_say(store, wandb_service):
    """The Hub's address is that of a server of this test, and the hook refuses even that."""
    script(
        """
        import sys
        seen = []
        def refuse(event, arguments):
            if event in ("socket.connect", "socket.getaddrinfo", "webbrowser.open"):
                seen.append(event)
                raise PermissionError(event)
        sys.addaudithook(refuse)
        import unilog
        with unilog.start(unilog.backends.Trackio(process=False), name="a") as run:
            run.log({"loss": 1})
        assert not seen, seen
        """,
        env={
            "HF_ENDPOINT": wandb_service.url,
            "HF_HUB_OFFLINE": "0",
            "TRACKIO_BUCKET_ID": "a/b",
            "TRACKIO_SPACE_ID": "a/b",
        },
    )
    assert stores.trackio_scalars(store, "a")["train/loss"] == [(1, 1)]
