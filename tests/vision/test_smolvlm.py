"""The real SmolVLM, which is the only published vision model that is small enough for tests."""

import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from stoker.chat.attachments import image_text
from stoker.chat.defaults import ChatDefaults
from stoker.cli.clients.discover import discover
from stoker.cli.terminal.conversation import TerminalChat
from stoker.cli.terminal.remote import RemoteModel
from tests.server.apis.test_images import APIS
from tests.server.conftest import serving
from tests.support.models.seeing import file_of, picture, user
from tests.support.oracles.transformers_oracle import error_of, scored

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def circle():
    image = Image.new("RGB", (400, 300), "white")
    ImageDraw.Draw(image).circle((200, 150), 100, "red")
    return image


@pytest.fixture(scope="module")
def smolvlm():
    with serving(MODEL, image_max_tokens=64, max_model_len=2048) as running:
        yield running


def processor_of(longest_edge):
    images = transformers.Idefics3ImageProcessorPil.from_pretrained(MODEL, size={"longest_edge": longest_edge})
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    return transformers.Idefics3Processor(images, tokenizer, image_seq_len=64, chat_template=tokenizer.chat_template)


def inputs_of(processor, image, messages):
    text = processor.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return processor(text=text, images=[image], return_tensors="pt")


def test_it_matches_transformers(smolvlm):
    messages = [user(circle(), "What is this?")]
    output, inputs = smolvlm.llm.chat(messages, scored(8)), inputs_of(processor_of(512), circle(), messages)
    assert smolvlm.llm.tokenize(messages) == inputs.input_ids[0].tolist()
    ids = torch.cat([inputs.input_ids[0], torch.tensor(output.token_ids[:-1])])
    reference = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad():  # the tower stays in float32, as ours does
        features = reference.get_image_features(inputs.pixel_values).pooler_output[0]
        embeddings = reference.get_input_embeddings()(ids)
        embeddings[ids == reference.config.image_token_id] = features
        truth, rounded = (
            reference.to(dtype)(inputs_embeds=embeddings[None].to(dtype)).logits[0].float().log_softmax(-1)
            for dtype in (torch.float32, torch.bfloat16)
        )
    bf16 = (rounded - truth).gather(1, truth.topk(8).indices).abs().amax(1)
    errors = torch.stack(list(map(error_of, output.prompt_logprobs + output.logprobs, truth)))
    print(
        f"largest error {errors.max():.4f} (BF16 {bf16.max():.4f}), mean {errors.mean():.4f} (BF16 {bf16.mean():.4f})"
    )
    assert errors.max() <= 2 * bf16.max() and errors.mean() <= 2 * bf16.mean()


def test_tiles_are_written_as_transformers_writes_them(smolvlm, monkeypatch):
    processor, image = processor_of(1536), picture(300, 170)
    monkeypatch.setattr(smolvlm.llm._images._processor, "size", processor.image_processor.size)
    messages = [user("Look: ", image, "\nWhat is this?")]
    assert smolvlm.llm.tokenize(messages) == inputs_of(processor, image, messages).input_ids[0].tolist()


@pytest.mark.parametrize("ask", APIS)
def test_it_names_what_it_sees_through_each_api(smolvlm, ask):
    answer = ask(smolvlm, circle(), in_result=False).lower()
    assert "circle" in answer, answer


def test_the_terminal_shows_a_server_an_image(smolvlm, capsys):
    model = RemoteModel(
        discover(str(smolvlm.http.base_url), None), {"temperature": 0, "max_tokens": 12}, ChatDefaults()
    )
    TerminalChat(model, None, [image_text(file_of(circle()))]).answer("What colour is the circle?")
    assert "red" in capsys.readouterr().out.lower()
