import pytest

from unilog.util.masking import without_credentials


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
