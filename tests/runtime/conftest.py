import os

import pytest


@pytest.fixture
def mock_nvidia_smi(tmp_path, monkeypatch):
    def install_mock(uuids):
        (path := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '%s\\n' {uuids}\n")
        path.chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return install_mock
