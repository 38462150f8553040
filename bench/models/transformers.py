"""Well-known models from `transformers`, at their published sizes, with seeded weights.

They are made from configurations, so nothing is downloaded. Dropout is off, so that a training
step's losses can be checked.
"""

from collections.abc import Callable
from typing import Any

import torch
import transformers as hf

_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def _bert() -> Any:
    return hf.BertModel(hf.BertConfig(**_NO_DROPOUT))


def _bert_classifier() -> Any:
    return hf.BertForSequenceClassification(hf.BertConfig(**_NO_DROPOUT))


def _minilm() -> Any:
    """all-MiniLM-L6-v2"""
    return hf.BertModel(hf.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536))


def _gpt2() -> Any:
    return hf.GPT2LMHeadModel(hf.GPT2Config())


def _smollm2() -> Any:
    """SmolLM2-135M"""
    sizes = {"vocab_size": 49_152, "hidden_size": 576, "intermediate_size": 1536}
    sizes |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, tie_word_embeddings=True))


def _vit() -> Any:
    return hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000))


def _resnet50() -> Any:
    return hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))


def _whisper() -> Any:
    """whisper-tiny"""
    return hf.WhisperForConditionalGeneration(hf.WhisperConfig())


_TOKENS, _IMAGE = ("input_ids",), ("pixel_values",)
_MODELS = {  # each with the names of its arguments
    "bert": (_bert, _TOKENS),
    "bert-classifier": (_bert_classifier, _TOKENS),
    "minilm": (_minilm, _TOKENS),
    "gpt2": (_gpt2, _TOKENS),
    "smollm2": (_smollm2, _TOKENS),
    "vit": (_vit, _IMAGE),
    "resnet50": (_resnet50, _IMAGE),
    "whisper": (_whisper, ("input_features", "decoder_input_ids")),
}


def load(name: str, dtype: torch.dtype, device: str) -> tuple[Any, Callable[..., torch.Tensor]]:
    """A model, and a function from its inputs to its logits or its last hidden states."""
    torch.manual_seed(0)
    make, keywords = _MODELS[name]
    model = make().to(device, dtype).eval()
    return model, lambda *inputs: model(**dict(zip(keywords, inputs)))[0]
