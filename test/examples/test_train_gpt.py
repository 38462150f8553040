"""The GPT's loss follows PyTorch's, its step compiles whole, and a bad file is named."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from examples import train_gpt
from llgrad import Tensor, dtypes, nn
from test.frontend.watching import no_compiling, only_replays

WORDS = ["the", "quick", "fox", "naïve", "jumps", "över", "日本", "dog.\n"]
TEXT = " ".join(np.random.default_rng(0).choice(WORDS, 400))
ALPHABET = sorted(set(TEXT))
TOKENS = np.array([ALPHABET.index(character) for character in TEXT], np.int32)
CONTEXT, WIDTH, HEADS, BATCH, LR = 8, 16, 2, 4, 0.02
TINY = f"--context {CONTEXT} --width {WIDTH} --heads {HEADS} --batch {BATCH} --layers 2".split()


@pytest.fixture(autouse=True)
def one_torch_thread():
    """At these sizes, PyTorch's threads mostly wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def tiny(dtype, context=CONTEXT, width=WIDTH, heads=HEADS, layers=2, device="CPU"):
    Tensor.manual_seed(0)
    model = train_gpt.GPT(len(ALPHABET), context, width, heads, layers, dtype)
    for parameter in nn.state.get_parameters(model):
        parameter.to_(device).realize()
    return model


def torch_weights(model):
    state = nn.state.get_state_dict(model)
    return {name: torch.tensor(x.numpy(), requires_grad=True) for name, x in state.items()}


def torch_logits(weights, heads, tokens):
    """With no casts: autocast chooses the precision of each operation."""
    width = weights["tokens"].shape[1]
    norm = lambda x, at: F.layer_norm(x, [width], weights[f"{at}.weight"], weights[f"{at}.bias"])
    x = weights["tokens"][tokens] + weights["positions"][: tokens.shape[1]]
    for block in [name.removesuffix(".qkv") for name in weights if name.endswith(".qkv")]:
        qkv = F.linear(norm(x, f"{block}.norm1"), weights[f"{block}.qkv"])
        q, k, v = [part.unflatten(2, (heads, -1)).transpose(1, 2) for part in qkv.chunk(3, 2)]
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + F.linear(attended.transpose(1, 2).flatten(2), weights[f"{block}.mix"])
        wide = F.linear(norm(x, f"{block}.norm2"), weights[f"{block}.up"])
        x = x + F.linear(F.gelu(wide, approximate="tanh"), weights[f"{block}.down"])
    return F.linear(norm(x, "norm"), weights["tokens"])


def torch_losses(model, steps, batch):
    weights = torch_weights(model)
    optimizer = torch.optim.AdamW(weights.values(), betas=(0.9, 0.95))
    random, losses = np.random.default_rng(0), []
    for number in range(steps):
        optimizer.param_groups[0]["lr"] = train_gpt.learning_rate(LR, (number + 0.5) / steps)
        rows = torch.tensor(train_gpt.pick_rows(TOKENS, batch, model.context, random)).long()
        with torch.autocast("cpu", torch.bfloat16, enabled=model.dtype == "bfloat16"):
            logits = torch_logits(weights, model.blocks[0].heads, rows[:, :-1])
            loss = F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def assert_follows_pytorch(model, steps, batch, tolerance):
    expected = torch_losses(model, steps, batch)
    training = train_gpt.train(model, TOKENS, steps, batch, LR, np.random.default_rng(0))
    losses = [next(training), next(training)]
    with only_replays(), no_compiling():
        losses += training
    np.testing.assert_allclose(losses, expected, rtol=0, atol=tolerance)
    assert {x.dtype for x in nn.state.get_parameters(model)} == {dtypes.float32}
    return losses


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("bfloat16", 2e-2)])
def test_the_loss_follows_pytorch(dtype, tolerance):
    losses = assert_follows_pytorch(tiny(dtype), 20, BATCH, tolerance)
    assert losses[-1] < losses[0] - 0.5


def test_the_loss_follows_pytorch_on_opencl(gpu):
    model = tiny("bfloat16", context=4, width=4, heads=1, layers=1, device=gpu.name)
    assert_follows_pytorch(model, 8, 1, 5e-3)


def test_attention_and_products_are_in_bfloat16():
    block = tiny("bfloat16").blocks[0]
    x = Tensor.zeros(1, CONTEXT, WIDTH)
    with train_gpt.autocast():
        assert (block.attend(x).dtype, block(x).dtype) == (dtypes.bfloat16, dtypes.float32)


def test_samples_match_pytorch_before_and_past_the_end_of_the_context():
    model = tiny("float32")
    weights, random, tokens = torch_weights(model), np.random.default_rng(0), [3, 1]
    sample = list(train_gpt.generate(model, tokens, 20, 0.1, np.random.default_rng(0)))
    for _ in range(20):
        logits = torch_logits(weights, HEADS, torch.tensor([tokens[-CONTEXT:]]))[0, -1].detach()
        tokens.append(int((logits.numpy() / 0.1 + random.gumbel(size=len(logits))).argmax()))
    assert sample == tokens[2:] and len(set(sample)) > 3


def test_the_command_line(tmp_path, capsys):
    (path := tmp_path / "text.txt").write_text(TEXT, "utf-8-sig", newline="\r\n")
    arguments = ["--steps", "20", "--lr", str(LR), "--prompt", "日本", "--count", "30"]
    train_gpt.main([str(path), *TINY, *arguments])
    figures, sample = capsys.readouterr().out.removesuffix("\n").split("\n\n", 1)
    *_, loss = train_gpt.train(tiny("bfloat16"), TOKENS, 20, BATCH, LR, np.random.default_rng(0))
    assert figures.endswith(f"last loss: {loss:.6f}")
    assert sample.startswith("日本") and len(sample) == 32 and set(sample) <= set(TEXT)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (path := tmp_path / "text.txt").write_text(TEXT, encoding, newline=newline)
    assert train_gpt.read_text(path, len(TEXT) - 1) == TEXT


def test_the_shortest_text_is_one_row():
    rows = train_gpt.pick_rows(np.arange(9), 2, 8, np.random.default_rng(0))
    assert rows.tolist() == [list(range(9))] * 2


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (None, [], "No such file or directory"),
        (b"", [], "text.txt is empty"),
        ("".encode("utf-8-sig"), [], "text.txt is empty"),
        (b"1234567\r\n", [], "text.txt is too short: --context 8 needs 9 characters, and it has 8"),
        ("a café in town".encode("cp1252"), [], "text.txt is not UTF-8 text"),
        ("a café in town".encode("utf-16"), [], "text.txt is not UTF-8 text"),
        (b"a cafe in town", ["--prompt", "a zoo"], "text.txt lacks: ['z']"),
        (b"a cafe in town", ["--heads", "3"], "--heads 3 doesn't divide --width 16"),
        (b"a cafe in town", ["--steps", "0"], "--steps must be at least 1"),
        (b"a cafe in town", ["--lr", "nan"], "--lr must be finite and at least 0"),
        (b"a cafe in town", ["--device", "ABACUS"], "ABACUS"),
    ],
)
def test_bad_input_is_a_usage_error(tmp_path, capsys, content, arguments, message):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit):
        train_gpt.main([str(path), *TINY, *arguments])
    assert message in capsys.readouterr().err
