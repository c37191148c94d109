import json
import shlex
import string
import time

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from unilog import HParams
from unilog.util.masking import mask_arguments, mask_text, without_credentials

SECRET_NAMES = [
    "password", "db_password", "PGPASSWORD", "api_key", "apiKey", "APIKey", "X-Api-Key", "WANDB.API_KEY", "token",
    "hub_token", "HF_TOKEN_WRITE", "OPENAI_API_KEY_2", "client_secret", "client_secret_prod", "aws_secret_access_key",
    "githubToken", "password_db", "SECRET_KEY_BASE", "token_hf",
]  # fmt: skip
ORDINARY_NAMES = [
    "max_tokens", "max_new_tokens", "tokenizer", "tokenizer_name", "token_type", "token_pooling", "pad_token",
    "eos_token", "pad_token_id", "tokens_per_second", "key", "key_dim", "cache_key", "monitor_key", "author",
    "forward_pass", "bypass", "password_file", "api_key_env", "secretary", "keyboard", "lr", "loss_per_token",
]  # fmt: skip
FORMS = {
    "assignment": lambda name, value: f"lr=0.1 {name}={value} batch=32",
    "flag": lambda name, value: f"train.py --{name} {value} --batch 32",
    "flag_with_equals": lambda name, value: f"train.py --{name}={value} --batch 32",
    "pair_on_a_command_line": lambda name, value: f"train.py {name} {value} batch 32",
    "query": lambda name, value: f"https://host/a?{name}={value}&batch=32",
    "header": lambda name, value: f"curl -H '{name}: {value}' --batch 32",
    "ini": lambda name, value: f"[db]\n{name} = {value}\nbatch = 32",
    "diff": lambda name, value: f'@@ -1 +1 @@\n+os.environ["{name}"] = "{value}"\n batch = 32',
    "annotated": lambda name, value: f'    {name}: str = "{value}"\n    batch: int = 32',
    "xml": lambda name, value: f"<{name}>{value}</{name}><batch>32</batch>",
    "entry": lambda name, value: f"- name: {name}\n  value: {value}\n- batch: 32",
    "yaml_in_a_repr": lambda name, value: repr(f"a: 1\n{name}: {value}\nbatch: 32"),
    "yaml_block": lambda name, value: f"a:\n  {name}: |\n    {value}\n    {value}\n  batch: 32",
    "printed_table": lambda name, value: f"  {name} ........ {value}\n  batch ........ 32",
}
QUOTING_FORMS = {
    "json": lambda name, value: json.dumps({name: value, "batch": 32}),
    "compact_json": lambda name, value: json.dumps({"a": {name: value}, "batch": 32}, separators=(",", ":")),
    "json_in_json": lambda name, value: json.dumps({"extra": json.dumps({name: value, "batch": 32})}),
    "yaml": lambda name, value: yaml.safe_dump({"db": {name: value}, "z": {"batch": 32}}),
    "repr": lambda name, value: f"Client({name}={value!r}, batch=32)",
    "dict": lambda name, value: repr({name: value.encode(), "batch": 32}),
    "pairs": lambda name, value: repr([(name, value), ("batch", 32)]),
    "argv": lambda name, value: repr(["train.py", f"--{name}", value, "--batch", "32"]),
    "shell": lambda name, value: shlex.join(["train.py", f"--{name}", value, "--batch", "32"]),
}
ALL_FORMS = FORMS | QUOTING_FORMS


def secrets(alphabet):
    """Each end is marked, so that a secret masked only in part shows."""
    return st.text(alphabet, max_size=12).map(lambda middle: f"Zq7{middle}4Kx9")


def is_gone(masked):
    return "Zq7" not in masked and "4Kx9" not in masked


@pytest.mark.parametrize("form", ALL_FORMS)
@given(name=st.sampled_from(SECRET_NAMES), data=st.data())
def test_a_secret_is_masked_and_what_follows_it_stays(form, name, data):
    punctuation = string.punctuation + " " if form in QUOTING_FORMS else "+/=_-!@#%"
    masked = mask_text(ALL_FORMS[form](name, data.draw(secrets("aZ0" + punctuation))))
    assert is_gone(masked) and "batch" in masked and "32" in masked
    assert mask_text(masked) == masked


@given(
    form=st.sampled_from(list(ALL_FORMS)),
    name=st.sampled_from(ORDINARY_NAMES),
    value=st.text(string.ascii_letters + string.digits + "./_-<>", min_size=1, max_size=16),
)
def test_ordinary_settings_stay(form, name, value):
    text = ALL_FORMS[form](name, value)
    assert mask_text(text) == text
    assert mask_arguments([f"--{name}", value, f"{name}={value}"]) == [f"--{name}", value, f"{name}={value}"]
    assert HParams({name: value}).values == {name: value}


@given(
    scheme=st.sampled_from(["https", "postgresql+psycopg", "redis", "s3"]),
    user=st.sampled_from(["", "me", "ada@example.org"]),
    password=secrets("aZ0/@:#?%&+!$,;()'"),
    host=st.sampled_from(["db", "db.example.org:5432", "[::1]:80"]),
)
def test_any_password_in_a_uri_is_masked(scheme, user, password, host):
    uri = f"{scheme}://{user}:{password}@{host}/runs"
    assert mask_text(f"Cannot reach '{uri}'.") == f"Cannot reach '{scheme}://{user}:***@{host}/runs'."
    assert without_credentials(uri) == f"{scheme}://{host}/runs"


@given(name=st.sampled_from(SECRET_NAMES), secret=secrets(string.printable))
def test_a_secret_argument_is_masked_whole(name, secret):
    masked = mask_arguments([f"--{name}", secret, "--lr", "3", f"+a.{name}={secret}", f"A.{name}", secret, "B.LR", "3"])
    assert masked == [f"--{name}", "***", "--lr", "3", f"+a.{name}=***", f"A.{name}", "***", "B.LR", "3"]


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("-H 'Authorization: Bearer abc' -v", "-H 'Authorization: Bearer ***' -v"),
        ("sent Bearer Zq7madeUp4Kx9.", "sent Bearer ***"),
        ("Cookie: a=1; session=2\nHost: x", "Cookie: ***\nHost: x"),
        ("password: correct horse battery  # old\nlr: 1", "password: ***  # old\nlr: 1"),
        ("api_keys:\n- a\n- b\nlr: 1", "api_keys:\n- ***\nlr: 1"),
        ("+  password: >\n+    abc\n+  lr: 1", "+  password: >\n+    ***\n+  lr: 1"),
        ('{"api_keys": ["a]", "b"], "password": 1234, "lr": 1}', '{"api_keys": "***", "password": "***", "lr": 1}'),
        ("db: {password: abc, token: abc lr: 1}", "db: {password: ***, token: *** lr: 1}"),
        ("Server=a;Pwd=b,c;Port=1", "Server=a;Pwd=***;Port=1"),
        ("Client(api_key=SecretStr('abc'), auth=('me', 'pw'))", "Client(api_key=SecretStr('***'), auth=***)"),
        ('add_argument("--token", default="abc")', 'add_argument("--token", default="***")'),
        ("curl -u me:pw host", "curl -u *** host"),
        ("me:pw@tcp(db:3306)/runs", "me:***@tcp(db:3306)/runs"),
        ("wandb login " + "0a" * 20, "wandb login ***"),
        (f'wandb.login(key="{"0a" * 20}")', 'wandb.login(key="***")'),
        ("Your API key: abc123", "Your API key: ***"),
        ("https://a.org/b?sv=1&sig=a%2Fb&x=1", "https://a.org/b?sv=1&sig=***&x=1"),
        ("a,redis://:pw@a:1,redis://:pw@b:1", "a,redis://:***@a:1,redis://:***@b:1"),
        ("git+https://abc@example.org/a/b@main", "git+https://***@example.org/a/b@main"),
        ("using hf_" + "a" * 34, "using ***"),
        ("-----BEGIN PRIVATE KEY-----\nabc\n-----END", "-----BEGIN PRIVATE KEY-----***-----END"),
    ],
)  # fmt: skip
def test_other_forms(text, masked):
    assert mask_text(text) == masked


@pytest.mark.parametrize(
    "text",
    [
        "W&B has no API key, so it is offline. Set WANDB_API_KEY or run `wandb login` first.",
        "Skipped 'token': it is a list, not a number.", "Invalid password: try again", "time per token: 12.5ms",
        "step 5 | loss/token=0.31 | tokens: 4096 | forward pass: 3ms", "--max-token 512 --no-auth config.yaml",
        '{"token": "<pad>", "api_key": null, "use_auth_token": false}', "token=[CLS]", "if password == other:",
        'api_key = os.environ["API_KEY"]', "token = tokenizer.decode(ids)", "api_key: ${oc.env:API_KEY}",
        "['user', 'password', 'email']", "ssh://git@example.org/a.git", "http://localhost:5000/#/runs/a@b",
        '{"url":"http://a:80/b","by":"ada@example.org"}', "python -u train.py", "docker run -u 1000:1000 image",
        "load(name, token=token)", "vocab[token] = index", "    token: bool | None = None",
        "image:tag@sha256/a", "http://localhost:80 by ada@example.org", "mysql -p$PASSWORD",
        "mAP@0.5:0.95 val:acc@5", "for token in tokens:\n    print(token)", "if not api_key:\n    raise Error",
    ],
)  # fmt: skip
def test_prose_output_and_code_stay(text):
    assert mask_text(text) == text


@pytest.mark.parametrize(
    "piece",
    [
        "a", "a.", "a:", "a://", "://a:", "a@", "?a", "\\", " ", "token=<", "token=1,", "token ", 'token="\\', "auth=[",
        'token=\\"\\\\', "token:\n ", "password>", "'token',", "eyJ-", "Bearer ", "-----BEGIN PRIVATE KEY-----", "-u a",
        "mysql ", "curl -u", "mysql -p'", "%3A%2F%2F%40", "a:b@", "sshpass -p ",
    ],
)  # fmt: skip
def test_the_work_grows_linearly_with_hostile_text(piece):
    def work(size):
        text = piece * (size // len(piece))
        began = time.thread_time()  # counts no other process's load
        for start in ("", "https://a:", "password: "):
            mask_text(start + text)
        return time.thread_time() - began

    assert work(40_000) < 60 * work(2_000) + 0.25  # quadratic work would take 400 times as long


@pytest.mark.parametrize(
    ("uri", "bare"),
    [
        ("postgresql://me:ab/cd@db:5432/runs", "postgresql://db:5432/runs"),
        ("postgresql://me:2024/cd@db/runs", "postgresql://db/runs"),
        ("mysql+pymysql://me:a@b/c?d#f@db/runs?ssl=1", "mysql+pymysql://db/runs"),
        ("mysql://me:a?b=c@db/runs", "mysql://db/runs"),
        ("https://ada@example.org:pw@tracker.example.org/api", "https://tracker.example.org/api"),
        ("https://ada@example.org:12/pw@tracker.example.org", "https://tracker.example.org"),
        ("https://token@[::1]:5000/a", "https://[::1]:5000/a"),
        ("postgresql://me:pw@db/runs?user=ada@example.org", "postgresql://db/runs"),
        ("git+https://token@example.org/org/repo@v1.2", "git+https://example.org/org/repo@v1.2"),
    ],
)
def test_credentials_are_taken_out_of_a_uri(uri, bare):
    assert without_credentials(uri) == bare


@pytest.mark.parametrize(
    "uri",
    [
        "sqlite:////home/ada@lab/mlflow.db", "file:///home/ada@lab/mlruns", "http://localhost:5000/models/a@best",
        "https://example.org/~ada@example.org", "databricks", "databricks://profile:prefix", "/home/ada@lab/mlruns",
        "arn:aws:sagemaker:eu-west-1:1:mlflow-tracking-server/a",
    ],
)  # fmt: skip
def test_a_uri_with_no_credentials_is_unchanged(uri):
    assert without_credentials(uri) == uri


@pytest.mark.parametrize(
    ("command", "masked"),
    [
        ("mysql -u ada -pZq7pw -h db -P 3306", "mysql -u ada -p*** -h db -P 3306"),
        ("/usr/bin/mysqldump -p'Zq7 pw' runs", "/usr/bin/mysqldump -p*** runs"),
        ("sshpass -p Zq7pw ssh -p 22 host", "sshpass -p *** ssh -p 22 host"),
        ("docker login -u ada -p Zq7pw example.org", "docker login -u ada -p *** example.org"),
        ("redis-cli -p 6379 -a Zq7pw ping", "redis-cli -p 6379 -a *** ping"),
        ("sqlcmd -U ada -P Zq7pw", "sqlcmd -U ada -P ***"),
        ("7z x -pZq7pw data.7z", "7z x -p*** data.7z"),
        ("curl -suada:Zq7pw host", "curl -suada:*** host"),
        ("curl --user=ada:Zq7pw host", "curl --user=ada:*** host"),
        ("smbclient -U ada%Zq7pw //host/data", "smbclient -U ada%*** //host/data"),
        ("openssl rsa -passin pass:Zq7pw", "openssl rsa -passin ***"),
        ("sqlplus ada/Zq7pw@db", "sqlplus ada/***"),
        ("mysql -p runs ; mkdir -p out", "mysql -p runs ; mkdir -p out"),
        ("docker run -p 80:80 image", "docker run -p 80:80 image"),
        ("train.py -p0.5 -a resnet", "train.py -p0.5 -a resnet"),
    ],
)
def test_a_password_that_only_its_program_gives_away(command, masked):
    assert mask_text(command) == mask_text(masked) == masked
    assert mask_arguments(shlex.split(command)) == shlex.split(masked)
    assert json.loads(mask_text(json.dumps({"a": command, "b": command}))) == {"a": masked, "b": masked}


@pytest.mark.parametrize(
    "form",
    [
        "next=postgresql%3A%2F%2Fada%3A{}%40db%2Fruns", r'"https:\/\/ada:{}@db\/runs"',
        "jdbc:oracle:thin:ada/{}@db:1521",
        "ada:{}@db.example.org/runs", "postgresql://ada:{0} {0}@db/runs", "jdbc:sqlserver://db;password={};a=1",
    ],
)  # fmt: skip
def test_a_password_in_an_oddly_spelled_address(form):
    assert mask_text(form.format("Zq7pw")) == form.replace("{0} {0}", "{}").format("***")
