"""A command that fails leaves every file as it was."""

import numpy as np
import pytest

from stoker.server.listen import listen
from stoker.state.offload.stores.folder import FolderStore


def contents(folder):
    return {path: (path.stat().st_mode, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


@pytest.mark.parametrize("store", ["full", "new"])
@pytest.mark.parametrize("failure", ["no_model", "no_memory", "port_in_use", "long_prompt"])
def test_a_failed_command_leaves_the_store_and_the_trace_unchanged(stoker, tiny_chat_model, tmp_path, store, failure):
    running = FolderStore(tmp_path / "full", 1 << 30)
    for index in range(11):
        running.put(f"entry-{index}", memoryview(bytes(600_000)))
    np.savez(tmp_path / "trace.npz", experts=np.zeros((5, 1, 1), np.int16))
    before = contents(tmp_path)
    flags = "--kv-store", tmp_path / store, "--kv-store-size", "1MiB", "--moe-record-trace", tmp_path / "trace.npz"
    with listen("127.0.0.1", 0) as holder:
        command, message = {
            "no_model": (["run", "no-such-model", "Hi"], "no folder"),
            "no_memory": (["run", tiny_chat_model, "Hi", "--host-memory", "2MiB"], "--host-memory"),
            "port_in_use": (["serve", tiny_chat_model, "--port", holder.getsockname()[1]], "in use"),
            "long_prompt": (["run", tiny_chat_model, "Hi there. " * 100, "--max-model-len", 32], "32"),
        }[failure]
        result = stoker(*command, "--device", "cpu", *flags)
    assert result.exit_code == 1 and message in result.stderr.rpartition("Error:")[2]
    assert contents(tmp_path) == before


def test_a_trace_does_not_overwrite_another_kind_of_file(stoker, tiny_chat_model, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("my notes")
    result = stoker("run", tiny_chat_model, "Hi", "--device", "cpu", "--moe-record-trace", notes)
    assert result.exit_code == 1 and "would be lost" in result.stderr
    assert notes.read_text() == "my notes"
