import json
import os
import pty
import shutil
import subprocess
import zipfile

import pytest

from stoker import LLM, ContextLengthError, Sampling
from stoker.chat.defaults import ChatDefaults
from stoker.cli.terminal.conversation import TerminalChat
from stoker.cli.terminal.local import LocalModel
from tests.support.models import seeing
from tests.support.models.chat_models import ANSWERS
from tests.support.scripted import script, think_without_end

FLAGS = ("--device", "cpu", "--max-tokens", 6, "--temperature", 0)
GREEDY = Sampling(max_tokens=6, temperature=0)


@pytest.fixture(scope="module")
def llm(tiny_chat_model):
    with LLM(tiny_chat_model, device="cpu") as llm:
        yield llm


def user(text):
    return {"role": "user", "content": text}


def test_answer_alone_is_on_stdout_and_speed_on_stderr(stoker, tiny_chat_model, llm):
    result = stoker("run", tiny_chat_model, "Hello", *FLAGS)
    expected = llm.chat([user("Hello")], GREEDY)
    assert (result.exit_code, result.stdout) == (0, expected.text + "\n")
    assert f"Prefill: {expected.prompt_tokens} tokens" in result.stderr
    assert "Decode: 5 tokens" in result.stderr


def test_images_come_before_the_prompt_and_a_bad_one_is_refused_at_once(stoker, seeing_models, tmp_path):
    model, path = seeing_models("qwen3_5_moe"), tmp_path / "a.png"
    seeing.picture(32, 24).save(path)
    with LLM(model, device="cpu") as llm:
        tokens = len(llm.tokenize([seeing.user(path, path, "Hello")]))
    assert f"Prefill: {tokens} tokens" in stoker("run", model, "Hello", "--image", path, "--image", path, *FLAGS).stderr
    for bad, reason in ((tmp_path / "none.png", "No such file"), (model / "config.json", "not a PNG")):
        refused = stoker("run", tmp_path / "no model", "Hello", "--image", bad)
        assert refused.exit_code and reason in f"{refused.stderr}{refused.exception}"


def test_a_reasoning_budget_closes_the_thought(stoker, chat_models, monkeypatch):
    with LLM(chat_models("qwen-xml"), device="cpu") as llm:
        think_without_end(monkeypatch, llm, "", " hmm", "</think>", "Four.")
        flags = "--device", "cpu", "--max-tokens", 50, "--reasoning-budget", 6, "--reasoning-budget-message", " Enough."
        result = stoker("run", chat_models("qwen-xml"), "2+2?", *flags)
    assert result.stdout == "Four.\n" and "hmm Enough." in result.stderr


def test_model_flag_system_message_and_sampling_flags(stoker, tiny_chat_model, llm):
    flags = ["--device", "cpu", "--system", "Be brief.", "--max-tokens", 6, "--seed", 5, "--top-k", 50]
    messages = [{"role": "system", "content": "Be brief."}, user("Hello")]
    expected = llm.chat(messages, Sampling(max_tokens=6, seed=5, top_k=50))
    assert stoker("run", "--model", tiny_chat_model, "Hello", *flags).stdout == expected.text + "\n"


@pytest.mark.parametrize(("prompt", "meant"), [([], "One\nTwo"), (["Sum up:"], "Sum up:\n\nOne\nTwo")])
def test_piped_text_is_the_prompt_or_follows_it(stoker, tiny_chat_model, llm, prompt, meant):
    result = stoker("run", tiny_chat_model, *prompt, *FLAGS, input="One\r\nTwo\r\n".encode("utf-8-sig"))
    expected = llm.chat([user(meant)], GREEDY)
    assert result.stdout == expected.text + "\n"
    assert f"Prefill: {expected.prompt_tokens} tokens" in result.stderr


def test_model_without_a_template_gets_plain_text(stoker, tiny_chat_model, llm, tmp_path):
    base = shutil.copytree(tiny_chat_model, tmp_path / "base", ignore=shutil.ignore_patterns("chat_template.*"))
    config = json.loads((base / "tokenizer_config.json").read_text())
    config.pop("chat_template", None)
    (base / "tokenizer_config.json").write_text(json.dumps(config))
    assert stoker("run", base, "Once upon", *FLAGS).stdout == llm.generate(["Once upon"], GREEDY)[0].text + "\n"


def test_chat_keeps_history_survives_a_long_turn_and_clears(llm, capsys):
    chat = TerminalChat(LocalModel(llm, GREEDY, ChatDefaults()), None)
    chat.answer("One")
    with pytest.raises(ContextLengthError):
        chat.answer("word " * 600)
    chat.answer("Two")
    chat.clear()
    chat.answer("Two")
    first = llm.chat([user("One")], GREEDY).text
    second = llm.chat([user("One"), {"role": "assistant", "content": first}, user("Two")], GREEDY).text
    printed = capsys.readouterr()
    assert printed.out == f"{first}\n{second}\n{llm.chat([user('Two')], GREEDY).text}\n"
    assert "--max-tokens" in printed.err
    TerminalChat(LocalModel(llm, Sampling(ignore_eos=True), ChatDefaults()), None).answer("word " * 440)
    assert "the context is full" in capsys.readouterr().err


def test_a_terminal_gets_a_chat_whose_answers_can_still_be_piped(spawn, tiny_chat_model, llm):
    keyboard, terminal = pty.openpty()
    process = spawn("run", tiny_chat_model, *FLAGS, stdin=terminal)
    expected = llm.chat([user("Hello")], GREEDY).text + "\n"
    os.write(keyboard, b"Hello\n")
    assert process.stdout.read(len(expected)) == expected
    os.write(keyboard, b"/exit\n")
    assert (process.communicate(timeout=120)[0], process.returncode) == ("", 0)
    os.close(keyboard)
    os.close(terminal)


def test_sigterm_leaves_a_last_report_and_a_finished_trace(spawn, tiny_chat_model, tmp_path):
    flags = "--device", "cpu", "--moe-collect-stats", "--moe-record-trace", tmp_path / "run.npz"
    process = spawn("run", tiny_chat_model, "Hello", "--temperature", 0, *flags)
    process.stdout.read(20)
    process.terminate()
    assert "MoE cache (" in process.communicate(timeout=60)[1]
    with zipfile.ZipFile(tmp_path / "run.npz") as archive:
        assert archive.testzip() is None


def test_silent_stdin_is_not_awaited_and_a_closed_stdout_is_no_crash(spawn, tiny_chat_model):
    process = spawn("run", tiny_chat_model, "Hello", *FLAGS)
    process.stdout.close()
    assert process.wait(timeout=120) == 1
    assert process.stderr.read().endswith("only the prompt is used.\n")


def test_reasoning_goes_to_stderr_and_is_kept_as_reasoning_in_the_history(chat_models, monkeypatch, capsys):
    said = ANSWERS["gpt-oss"].format("Hello!\n\nMore.").replace("Easy.", "User\n\ngreets.")
    with LLM(chat_models("gpt-oss"), device="cpu") as llm:
        prompts = []
        script(monkeypatch, llm, lambda prompt: prompts.append(prompt) or said)
        chat = TerminalChat(LocalModel(llm, Sampling(stop="\n\n"), ChatDefaults()), None)
        chat.answer("Hi")
        chat.answer("Again")
    printed = capsys.readouterr()
    assert printed.out == "Hello!\nHello!\n" and printed.err.count("User\n\ngreets.") == 2
    assert "<|channel|>final<|message|>Hello!<|end|>" in prompts[1] and "greets" not in prompts[1]


def test_a_slow_command_in_a_pipeline_is_awaited(spawn, tiny_chat_model, llm):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as slow:
        process = spawn("run", tiny_chat_model, "Sum up:", *FLAGS, stdin=slow.stdout)
        assert "Waiting" in next(line for line in process.stderr if "standard input" in line)
        slow.stdin.write(b"Late text")
        slow.stdin.close()
        assert process.stdout.read() == llm.chat([user("Sum up:\n\nLate text")], GREEDY).text + "\n"
