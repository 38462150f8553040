"""The backend on models from `transformers`: tiny random ones, and under stress pretrained ones."""

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

from llgrad.torch import backend, report
from support.architectures import ARCHITECTURES, text

SENTENCES = ["The capital of France is", "A compiler turns programs into fast machine code, and"]


@pytest.fixture(autouse=True)
def _all_is_compiled():
    torch.compiler.reset()
    backend.reset()
    torch.manual_seed(0)
    yield
    assert report().kernels and not report().fallbacks, report()


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.stress) for name in names]


def assert_alike(found, expected):
    assert_close(found, expected, rtol=1e-3, atol=1e-4 * expected.abs().max().item() + 1e-7)


@torch.no_grad()
def check_inference(model, inputs):
    assert_alike(torch.compile(model.eval(), backend=backend)(**inputs)[0], model(**inputs)[0])


def check_generation(model, inputs, **options):
    options |= {"do_sample": False, "min_new_tokens": 10, "max_new_tokens": 10}
    expected = model.eval().generate(**inputs, **options)
    model.forward = torch.compile(model.forward, backend=backend)
    assert torch.equal(model.generate(**inputs, **options), expected)
    assert report().segments <= 4  # and not one for each length


@pytest.mark.parametrize("name", ["gpt2", "vit", "whisper"])
def test_inference(name):
    check_inference(*ARCHITECTURES[name]())


@pytest.mark.parametrize("name", ["bert", "resnet", *slow("gpt2", "llama", "vit", "whisper")])
def test_gradients(name):
    model, inputs = ARCHITECTURES[name]()
    model.train(name == "resnet")  # the others have dropout
    weights = [x for x in model.parameters() if x.requires_grad]

    def gradients(f):
        found = torch.autograd.grad(f(**inputs).logits.cos().sum(), weights, allow_unused=True)
        return torch.cat([x.flatten() for x in found if x is not None])

    assert_alike(gradients(torch.compile(model, backend=backend)), gradients(model))


@pytest.mark.parametrize("cache", ["dynamic", *slow("static")])
def test_generation(cache):
    check_generation(ARCHITECTURES["llama"]()[0], text(), cache_implementation=cache)


def _tokens(name):
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(SENTENCES, padding=True, return_tensors="pt")


@pytest.mark.stress
@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"]
)
def test_pretrained_encoders(name):
    check_inference(hf.AutoModel.from_pretrained(name), _tokens(name))


@pytest.mark.stress
@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "microsoft/resnet-50"])
def test_pretrained_classifiers(name):
    model = hf.AutoModelForImageClassification.from_pretrained(name)
    check_inference(model, {"pixel_values": torch.randn(1, 3, 224, 224)})


@pytest.mark.stress
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained_language_models(name):
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    check_generation(model, _tokens(name))


@pytest.mark.stress
def test_pretrained_whisper():
    model = hf.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    encoder = model.get_encoder()
    inputs = {"input_features": torch.randn(1, 80, 3000) / 4}
    check_inference(encoder, inputs)
    backend.reset()
    check_generation(model, inputs, language="en")
