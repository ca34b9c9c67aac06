import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty disk cache, for this process and those that it starts."""
    monkeypatch.setenv("KFUSE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("KFUSE_CACHE_MB")
    return tmp_path / "cache"
