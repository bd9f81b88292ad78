"""--config, mostly through `stoker bench`, whose work is replaced so that the parsed values can be seen."""

import pytest

from stoker.options import Options


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (path := tmp_path / "stoker.toml").write_bytes(text.encode(encoding))
        return path

    return write


@pytest.fixture
def parsed(stoker, config, monkeypatch):
    def parse(text, *flags, encoding="utf-8"):
        seen = {}
        monkeypatch.setattr("stoker.bench.protocol.run_bench", lambda **given: seen.update(given))
        result = stoker("bench", "--json", *flags, "--config", config(text, encoding))
        assert result.exit_code == 0, result.stderr
        return seen

    return parse


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_kind_of_flag_is_read_and_other_commands_keys_are_skipped(parsed, encoding):
    lines = 'model = "a/b"', 'max-model-len = "32k"', "num_tokens = 65536", "no-moe-overlap = true", "batch = [1, 8]"
    lines += "moe-cache-rate = 0.5", "random-weights = true", "port = 80", 'system = "Be brief."'
    seen = parsed("\r\n".join(lines), encoding=encoding)
    assert (seen["model"], seen["batches"]) == ("a/b", [1, 8])
    assert seen["options"] == Options(
        max_model_len=32768, num_tokens=65536, moe_overlap=False, moe_cache_rate=0.5, random_weights=True
    )


def test_the_command_line_wins(parsed):
    text = 'model = "a/b"\nnum-tokens = 64\nrandom-weights = true\nmoe-cache-rate = 0.5\ngpu-memory = "8G"\ntp-size = 2'
    seen = parsed(text, "c/d", "--num-tokens", 128, "--no-random-weights", "--moe-cache-size", 9, "--memory-ratio", 0.5)
    assert seen["model"] == "c/d"
    assert seen["options"] == Options(num_tokens=128, moe_cache_size=9, memory_ratio=0.5, tp_size=2)


def test_relative_paths_start_from_the_files_folder(parsed, tmp_path):
    (tmp_path / "m.gguf").touch()
    seen = parsed('model = "m.gguf"\nkv-store = "context"\nreplay = "/traces/a.npz"')
    assert (seen["model"], seen["options"].kv_store) == (str(tmp_path / "m.gguf"), str(tmp_path / "context"))
    assert str(seen["replay"]) == "/traces/a.npz"
    assert parsed('kv-store = "valkey://host"', "a/b")["options"].kv_store == "valkey://host"


def test_after_a_model_from_the_file_runs_argument_is_the_prompt(stoker, config, tiny_chat_model):
    flags = "--device", "cpu", "--max-tokens", 4, "--temp", 0
    expected = stoker("run", tiny_chat_model, "Hi", *flags).stdout
    path = config(f'model = "{tiny_chat_model}"\ndevice = "cpu"\nmax-tokens = 4\ntemp = 0\nstop = ["never said"]')
    assert stoker("run", "--config", path, "Hi").stdout == expected != ""
    assert "/no/such" in stoker("run", "--config", path, "/no/such", "Hi").stderr


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("max-model-length = 9", "Did you mean 'max-model-len'?"),
        ("ctx-size = 9", "Did you mean 'max-model-len'?"),
        ('config = "other.toml"', "unknown key"),
        ("[settings]\nport = 80", "in no section"),
        ("gpu-memory = 8GiB", "line 1"),
        ('moe-overlap = "no"', "true or false"),
        ("port = [1, 2]", "one value"),
        ("port = 1.5", "--port"),
        ("tp-size = true", "--tp-size"),
        ("tp-size = 1\ntp_size = 2", "twice"),
        ('api-key = ""', "--api-key is empty"),
    ],
)
def test_a_mistake_in_the_file_is_named(stoker, config, text, named):
    result = stoker("serve", "no-such-model", "--config", config(text))
    assert result.exit_code and named in result.stderr


@pytest.mark.parametrize(("path", "named"), [("/no/such.toml", "No such file"), ("/dev/zero", "4 MiB")])
def test_a_file_that_cannot_be_read_is_named(stoker, path, named):
    assert named in stoker("plan", "--config", path).stderr
