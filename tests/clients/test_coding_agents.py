"""The real clients, started by `stoker launch`, against the real server. Only the model's tokens are scripted."""

import functools
import json
import os
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import pytest

from tests.server.conftest import serving
from tests.support.models.chat_models import ANSWERS, MODELS, THOUGHT, save_chat_model
from tests.support.models.seeing import picture, save_seeing_model
from tests.support.scripted import script

pytestmark = pytest.mark.slow

KEY, NAME, CONTEXT = "sesame", "org/Tiny-0.1B:Q4_K", 65536
TASK, NOTE, REPORT = "What does note.txt say?", "The kettle is in Łódź.", "It says where the kettle is."
ELSEWHERE = "http://127.0.0.1:0"


@dataclass
class Agent:
    arguments: list
    tool: str
    values: dict
    config_path: str
    config: str  # the user's own settings, which name another server and cause no outside traffic
    variables: dict = field(default_factory=dict)


AGENTS = {
    "claude": Agent(
        ["--print", TASK, "--allowedTools", "Bash(cat *)"],
        "Bash",
        {"description": "Read the note", "command": "cat note.txt"},
        ".claude/settings.json",
        json.dumps(
            {
                "model": "opus",
                "env": {
                    "ANTHROPIC_BASE_URL": ELSEWHERE,
                    "ANTHROPIC_AUTH_TOKEN": "other",
                    "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "5",
                },
            }
        ),
        {"CLAUDE_CODE_USE_BEDROCK": "1"},
    ),
    "codex": Agent(
        ["exec", "--strict-config", "--skip-git-repo-check", TASK],
        "exec_command",
        {"cmd": "cat note.txt", "login": False},
        ".codex/config.toml",
        'model = "other"\nmodel_provider = "other"\nfeatures.plugins = false\n'
        f'model_providers.other = {{name = "Other", base_url = "{ELSEWHERE}"}}\n',
    ),
    "opencode": Agent(
        ["run", TASK],
        "bash",
        {"command": "cat note.txt", "timeout": 60000},
        ".config/opencode/opencode.json",
        json.dumps({"$schema": "https://opencode.ai/config.json", "model": "other/model"}),
        {"npm_config_offline": "true"},  # it fetches its plugin library otherwise
    ),
}


def call(dialect, tool, values):
    whole = json.dumps({"name": tool, "arguments": values})
    parameters = "".join(
        f"<parameter={key}>\n{value if isinstance(value, str) else json.dumps(value)}\n</parameter>\n"
        for key, value in values.items()
    )
    return {
        "granite": f"<|tool_call|>[{whole}]",
        "qwen-json": f"<think>\n{THOUGHT}\n</think>\n\n<tool_call>\n{whole}\n</tool_call>",
        "qwen-xml": f"{THOUGHT}\n</think>\n\n<tool_call>\n<function={tool}>\n{parameters}</function>\n</tool_call>",
        "gpt-oss": f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.{tool} <|constrain|>json<|message|>{json.dumps(values)}<|call|>",
    }[dialect]


@pytest.fixture(scope="module")
def servers(tmp_path_factory, granite):
    @functools.cache
    def start(dialect):
        model = save_chat_model(tmp_path_factory.mktemp(dialect), dialect, granite, context=CONTEXT)
        return stack.enter_context(serving(model, api_key=KEY, name=NAME, num_tokens=CONTEXT))

    with ExitStack() as stack:
        yield start


def record(monkeypatch, llm):
    """Returns a list that fills with each request's prompt, sampling and pieces."""
    requests, submit = [], llm.submit

    def recording(prompt, sampling, deliver, *rest, **named):
        requests.append((llm.detokenize(prompt), sampling, pieces := []))
        return submit(prompt, sampling, lambda piece: (pieces.append(piece), deliver(piece)), *rest, **named)

    monkeypatch.setattr(llm, "submit", recording)
    return requests


# qwen-xml's model is the hard case: with recurrent state, it resumes only from a snapshot.
@pytest.mark.parametrize(
    "dialect", [pytest.param(each, marks=[] if each == "qwen-xml" else pytest.mark.exhaustive) for each in MODELS]
)
@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_runs_a_tool_and_reuses_its_prompt(
    name, dialect, installed, servers, python, home, project, monkeypatch
):
    agent, program = AGENTS[name], installed(f"clients/node_modules/.bin/{name}")
    running = servers(dialect)
    (project / "note.txt").write_text(NOTE)
    config = home / agent.config_path
    config.parent.mkdir(parents=True)
    config.write_text(agent.config)

    def is_main(prompt):
        return "title generator" not in prompt

    def answer(prompt):
        if is_main(prompt) and "cat note.txt" not in prompt:
            return call(dialect, agent.tool, agent.values)
        return ANSWERS[dialect].format(REPORT if is_main(prompt) else "A title")

    script(monkeypatch, running.llm, answer)
    requests = record(monkeypatch, running.llm)
    command = ["-m", "stoker", "launch", name, "--url", running.http.base_url, "--api-key", KEY, "--", *agent.arguments]
    output = python(*command, PATH=f"{program.parent}{os.pathsep}{os.environ['PATH']}", **agent.variables)

    (_, sampling, first), (prompt, _, second) = [each for each in requests if is_main(each[0])]
    print(f"{name}, {dialect}: {second[0].cached_tokens} tokens reused after a prompt of {first[0].prompt_tokens}")
    assert output.strip() == REPORT
    assert NOTE in prompt
    assert THOUGHT in prompt or dialect == "granite"
    assert second[0].cached_tokens >= 0.95 * first[0].prompt_tokens
    assert sampling.max_tokens == (None if name == "codex" else CONTEXT // 4)
    assert config.read_text() == agent.config


LOOKS = {  # the tool with which each agent opens an image, and that tool's argument
    "claude": ("Read", "file_path"),
    "codex": ("view_image", "path"),
    "opencode": ("read", "filePath"),
}


@pytest.fixture(scope="module")
def seeing_server(tmp_path_factory, granite):
    folder = tmp_path_factory.mktemp("seeing")
    model = save_seeing_model(
        folder, "qwen3_5_moe", CONTEXT, granite, layer_types=["linear_attention"] * 2 + ["full_attention"]
    )
    with serving(model, api_key=KEY, name=NAME, num_tokens=CONTEXT) as running:
        yield running


@pytest.mark.parametrize("name", AGENTS)
def test_an_image_that_an_agent_opens_reaches_the_model(
    name, installed, seeing_server, python, home, project, monkeypatch
):
    agent, program, (tool, key) = AGENTS[name], installed(f"clients/node_modules/.bin/{name}"), LOOKS[name]
    picture(96, 64).save(project / "shot.png")
    config = home / agent.config_path
    config.parent.mkdir(parents=True)
    config.write_text(agent.config)

    def answer(prompt):
        if "title generator" in prompt or "shot.png" in prompt:
            return ANSWERS["qwen-xml"].format(REPORT)
        return call("qwen-xml", tool, {key: str(project / "shot.png")})

    script(monkeypatch, seeing_server.llm, answer)
    requests, url = record(monkeypatch, seeing_server.llm), seeing_server.http.base_url
    command = ["-m", "stoker", "launch", name, "--url", url, "--api-key", KEY, "--", *agent.arguments]
    output = python(*command, PATH=f"{program.parent}{os.pathsep}{os.environ['PATH']}", **agent.variables)
    [prompt] = [prompt for prompt, _, _ in requests if "shot.png" in prompt]
    assert f"<|vision_start|>{'<|image_pad|>' * 12 * 8}<|vision_end|>" in prompt, prompt[-1500:]
    assert output.strip() == REPORT


MAY_WRITE = {
    "claude": ["--print", TASK, "--allowedTools", "Bash(touch *)"],
    "codex": ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write", TASK],
    "opencode": ["run", TASK],
}


@pytest.mark.parametrize("ending", ["token limit", "end of turn"])
@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_never_runs_a_truncated_call(name, ending, installed, servers, python, home, project, monkeypatch):
    """A whole call comes first, to show that the client would have run the command."""
    agent, program = AGENTS[name], installed(f"clients/node_modules/.bin/{name}")
    running, key = servers("qwen-xml"), "cmd" if name == "codex" else "command"
    config = home / agent.config_path
    config.parent.mkdir(parents=True)
    config.write_text(agent.config)
    others = {each: value for each, value in agent.values.items() if each != key}
    whole, cut = (call("qwen-xml", agent.tool, others | {key: f"touch {file}"}) for file in ("whole", "cut short"))
    half = cut.partition(" short")[0]
    answers, submit = [whole, cut if ending == "token limit" else half], running.llm.submit

    def is_main(prompt):
        return "title generator" not in prompt

    def limited(prompt, sampling, deliver):
        if answers == [cut] and is_main(running.llm.detokenize(prompt)):
            sampling = replace(sampling, max_tokens=len(running.llm.tokenize(half)))
        return submit(prompt, sampling, deliver)

    def answer(prompt):
        return answers.pop(0) if answers and is_main(prompt) else ANSWERS["qwen-xml"].format(REPORT)

    script(monkeypatch, running.llm, answer)
    monkeypatch.setattr(running.llm, "submit", limited)
    command = ["-m", "stoker", "launch", name, "--url", running.http.base_url, "--api-key", KEY, "--", *MAY_WRITE[name]]
    path = f"{program.parent}{os.pathsep}{os.environ['PATH']}"
    print(python(*command, PATH=path, may_fail=True, **agent.variables))
    assert not answers
    assert [file.name for file in project.iterdir() if not file.name.startswith(".")] == ["whole"]
