import copy
import pickle

import pytest
import torch
from support.known import curves, update
from support.processes import script
from torch import nn

import unilog
from unilog.recording.probes import watch

X = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(4, 1))


def norm(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm().item()


@pytest.mark.parametrize("logs_first", [False, True])
@pytest.mark.parametrize("path", ["host", "deferred"])
def test_values_land_on_the_step_they_describe_whether_log_comes_before_or_after_the_update(logs_first, path, request):
    if path == "deferred":
        request.getfixturevalue("deferred")
    optimizer = torch.optim.SGD((model := network()).parameters(), 0.1)
    scheduler, truth = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), {}
    with unilog.start([]) as run:
        run.watch(model, every=2)
        for step in range(1, 5):
            output = model(X)
            if logs_first:
                run.log({"loss": output.mean()})
            output.mean().backward()
            before = (optimizer.param_groups[0]["lr"], norm(model), output.max().item())
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            truth[step] = (*before, model[4].weight.max().item())
            if not logs_first:
                run.log({"loss": output.mean()})
            with torch.no_grad():
                model.eval()(X * 100)
                model.train()
    history = unilog.read(run.dir)
    assert history.scalars("lr") == [(step, truth[step][0]) for step in range(1, 5)]
    assert history.scalars("gradients/global_norm") == [(step, pytest.approx(truth[step][1])) for step in (2, 4)]
    for column, name in ((2, "activations/4"), (3, "weights/4.weight")):
        assert [(step, value.max) for step, value in history.media(name)] == [
            (step, truth[step][column]) for step in (2, 4)
        ]
    assert history.media("activations/1")[0][1].min < 0  # binned before the ReLU overwrote it


@pytest.mark.parametrize("fused", [False, True])
def test_gradients_are_accumulated_and_unscaled(fused):
    model, scaler = nn.Linear(1, 1, bias=False), torch.amp.GradScaler("cpu", 256)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=fused)
    with unilog.attach(model, [], optimizer=optimizer, watch={"every": 1}) as run:
        for value in (2.0, 3.0):
            scaler.scale(model(torch.tensor([value])).sum()).backward()
        scaler.step(optimizer)
        run.log({"loss": 1})
    assert unilog.read(run.dir).scalars("gradients/global_norm") == [(1, 5)]


def test_gradients_of_a_closure_and_sparse_ones():
    model = nn.Embedding(10, 1, sparse=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with unilog.attach(model, [], watch={"every": 1}) as run:
        optimizer.step(lambda: model(torch.tensor([3, 3])).sum().backward())
        run.log({"loss": 1})
    ((_, histogram),) = unilog.read(run.dir).media("gradients/weight")
    assert (histogram.counts[0], histogram.counts[-1], histogram.max) == (9, 1, 2)


def test_steps_that_are_not_due_bin_nothing_and_include_selects(monkeypatch):
    binned = []
    monkeypatch.setattr(watch, "Histogram", lambda values: binned.append(values) or unilog.Histogram(values))
    monkeypatch.setattr(watch, "histograms_of", lambda named: {name: watch.Histogram(one) for name, one in named})
    optimizer = torch.optim.SGD((model := network()).parameters(), 0.1)
    with unilog.start([]) as run:
        run.watch(model, every=10, include="4")
        for _ in range(25):
            run.log({"loss": update(optimizer, model(X).mean())})
    assert len(binned) == 2 * 5
    assert sorted({name for name in unilog.read(run.dir).names if "4" in name}) == [
        "activations/4", "gradients/4.bias", "gradients/4.weight", "weights/4.bias", "weights/4.weight",
    ]  # fmt: skip


def test_the_same_seed_gives_bit_identical_weights_statistics_and_random_state():
    def train(logged):
        optimizer = torch.optim.Adam((model := network()).parameters())
        run = logged and unilog.attach(model, ["csv"], optimizer=optimizer, watch={"what": "all", "every": 1})
        for _ in range(5):
            loss = update(optimizer, model(X).mean())
            if run:
                run.log({"loss": loss})
        return [*model.state_dict().values(), torch.get_rng_state()]

    assert all(map(torch.equal, train(False), train(True)))


def test_a_model_pickled_while_attached_loads_without_unilog():
    optimizer = torch.optim.SGD((model := network()).parameters(), 0.1)
    with unilog.attach(model, [], optimizer=optimizer, watch={"what": "all", "every": 1}):
        torch.save((model, optimizer), "model.pt")
        assert b"unilog" not in pickle.dumps(copy.deepcopy(model))
    script("""
        import sys, torch
        sys.modules["unilog"] = None
        assert torch.load("model.pt", weights_only=False)[0](torch.ones(2, 3)).shape == (2, 1)
    """)


def test_a_compiled_model_says_that_it_has_no_activations(warnings):
    model = torch.compile(network(), backend="eager")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with unilog.attach(model, [], watch={"what": "all", "every": 1}) as run:
        assert warnings() == ["watch cannot show activations: the model is compiled."]
        run.log({"loss": update(optimizer, model(X).mean())})
    assert {"weights/0.weight", "gradients/0.weight"} < set(unilog.read(run.dir).names)


def test_every_group_has_a_rate_and_momentum_appears_once_it_moves():
    model = network()
    first = torch.optim.SGD(
        [{"params": model[0].parameters(), "name": "stem"}, {"params": model[1].parameters(), "lr": 0.5}], 0.25, 0.9
    )
    second = torch.optim.AdamW(model[4].parameters(), 0.125)
    with unilog.attach(model, [], optimizer=[first, second]) as run:
        for step in range(1, 4):
            first.param_groups[0]["momentum"] = 0.9 if step < 3 else 0.8
            update(first, model(X).mean())
            run.log({"loss": update(second, model(X).mean())})
    found = curves(run.dir)
    del found["train/loss"]
    assert found.pop("train/momentum/SGD/stem") == [(2, 0.9), (3, 0.8)]
    rates = {"train/lr/SGD/stem": 0.25, "train/lr/SGD/group1": 0.5, "train/lr/AdamW": 0.125}
    assert found == {name: [(step, rate) for step in (1, 2, 3)] for name, rate in rates.items()}


def test_the_users_own_rate_wins(warnings):
    optimizer = torch.optim.SGD((model := network()).parameters(), 0.25)
    with unilog.attach(model, [], optimizer=optimizer) as run:
        for own in (None, 7):
            run.log({"loss": update(optimizer, model(X).mean()), "train/lr": own})
    assert unilog.read(run.dir).scalars("lr") == [(1, 0.25), (2, 7)] and warnings() == []


def test_a_trace_runs_only_when_due_and_a_failing_one_warns_once(warnings):
    calls = []
    with unilog.start([]) as run:
        run.trace("picture", lambda context: calls.append(context.step) or unilog.Image(torch.eye(2)), every=3)
        run.trace("broken", lambda context: 1 / 0)
        run.trace("inner", lambda context: run.log({"from_inside": 1}), every=7)
        for _ in range(7):
            run.log({"loss": 1})
    history = unilog.read(run.dir)
    assert calls == [step for step, _ in history.media("picture")] == [3, 6]
    assert history.scalars("from_inside") == [(7, 1)] and history.step == 7
    assert len(warnings()) == 1 and "'broken'" in warnings()[0]


@pytest.mark.parametrize("every", [1, 2])
def test_micro_batches_that_share_a_step_get_that_steps_update(every):
    model = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    with unilog.attach(model, [], optimizer=optimizer, watch={"every": every}) as run:
        torch.jit.script(copy.deepcopy(model))
        for index in range(8):
            (loss := model(torch.tensor([float(index)])).sum()).backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
                optimizer.param_groups[0]["lr"] /= 2
            run.log({"loss": loss}, step=index // 2 + 1)
    found = curves(run.dir)
    assert found["train/lr"] == [(1, 1), (2, 0.5), (3, 0.25), (4, 0.125)]
    assert found["gradients/global_norm"] == [(1, 1), (2, 5), (3, 9), (4, 13)][every - 1 :: every]
    assert unilog.read(run.dir).media("weights/weight")[-1][1].mean == model.weight.item()


@pytest.mark.parametrize("every", [1, 4])
def test_watch_says_once_that_an_optimizer_of_master_weights_leaves_no_gradients(warnings, every):
    model = torch.nn.Linear(2, 1)
    masters = [weight.detach().clone().requires_grad_() for weight in model.parameters()]
    optimizer = torch.optim.SGD(masters, lr=0.1)
    with unilog.start([]) as run:
        run.watch(model, what="gradients", every=every)
        for _ in range(5):
            model(torch.ones(1, 2)).sum().backward()
            for weight, master in zip(model.parameters(), masters, strict=True):
                master.grad = weight.grad
            model.zero_grad()
            optimizer.step()
            run.log({"x": 1})
    assert [text[:28] for text in warnings()] == ["watch has found no gradients"]
