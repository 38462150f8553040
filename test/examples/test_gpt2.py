"""GPT-2 agrees with transformers, and no token compiles anything."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from bench.models import seeded
from bench.models import torch as peer
from examples import gpt2
from llgrad import Tensor
from test.frontend.watching import no_compiling, only_replays

SMALL = {"n_layer": 2, "n_head": 3, "n_embd": 48, "n_positions": 40, "vocab_size": 101}
PROMPT = [5, 77, 3, 100, 0, 42]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", **SMALL}))
    save_file(dict(seeded.gpt2(SMALL)), tmp_path / "model.safetensors", {"format": "pt"})
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(101)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def all_logits(model, prompt, following):
    """After the prompt, and after each token that follows."""
    steps = [(prompt, 0), *[([token], at) for at, token in enumerate(following, len(prompt))]]
    return np.stack([model(Tensor(x, device=model.device), at).numpy() for x, at in steps])


def assert_matches_transformers(source, prompt, count, device):
    from transformers import GPT2LMHeadModel

    model, reference = gpt2.load(source, device), GPT2LMHeadModel.from_pretrained(source).eval()
    tokens = list(gpt2.generate(model, prompt, count))
    with torch.no_grad():
        expected = reference(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    assert tokens == expected.argmax(1).tolist() and len(tokens) == count
    np.testing.assert_allclose(all_logits(model, prompt, tokens[:-1]), expected, rtol=0, atol=1e-3)


def test_logits_and_greedy_tokens_match_transformers(folder, device):
    assert_matches_transformers(folder, PROMPT, 12, device)


def test_every_position_matches_pytorch_with_one_trace(folder, device):
    model, reference = gpt2.load(folder, device), peer.GPT2(SMALL, peer.load(seeded.gpt2(SMALL)))
    text = np.random.default_rng(0).integers(SMALL["vocab_size"], size=40).tolist()
    all_logits(model, text[:6], text[6:7])
    with only_replays(), no_compiling():
        found = all_logits(model, text[:6], text[6:])
    expected = [reference(torch.tensor(text[:end]), 0) for end in range(6, 41)]
    np.testing.assert_allclose(found, np.stack(expected), rtol=0, atol=1e-4)
    with pytest.raises(ValueError, match="can't read 1 tokens at 40 of 40"):
        model(Tensor([1], device=device), 40)


def test_a_second_prompt_and_the_end_of_the_context(folder):
    model = gpt2.load(folder)
    list(gpt2.generate(model, PROMPT, 3))
    for prompt in (PROMPT[::-1] * 2, [7]):
        tokens = list(gpt2.generate(model, prompt, 100))
        assert len(tokens) == 41 - len(prompt)
        assert tokens == list(gpt2.generate(gpt2.load(folder), prompt, 100))


def test_the_command_line(folder, capsys):
    gpt2.main(["w5 w77", "--model", str(folder), "--count", "4", "--temperature", "2"])
    tokens = gpt2.generate(gpt2.load(folder), [5, 77], 4, temperature=2)
    assert capsys.readouterr().out.split() == [f"w{n}" for n in (5, 77, *tokens)]


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        (["w1 " * 41], {}, "the prompt has 41 tokens, not 1 to 40"),
        (["w1\udcff"], {}, "can't encode"),
        (["--seed", "-1"], {}, "--seed and --temperature at least 0"),
        (["--model", "./nowhere"], {}, "No such file or directory"),
        ([], {"activation_function": "relu"}, "activation_function=relu, which is not supported"),
        ([], {"n_layer": 3}, "the config has n_layer=3, but the weights 2"),
        ([], {"n_layer": 1}, "the config has n_layer=1, but the weights 2"),
        ([], {"n_head": 0}, "n_head=0 doesn't divide"),
    ],
)
def test_bad_input_is_a_usage_error(folder, capsys, arguments, config, message):
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2", **SMALL, **config}))
    with pytest.raises(SystemExit):
        gpt2.main(["--model", str(folder), *arguments])
    assert message in capsys.readouterr().err


@pytest.mark.stress
def test_the_published_model(device):
    tokenizer = Tokenizer.from_file(str(gpt2.fetch("openai-community/gpt2", "tokenizer.json")))
    prompt = tokenizer.encode("A compiler turns a program into").ids
    assert_matches_transformers("openai-community/gpt2", prompt, 30, device)
