"""Tiny models of well-known architectures from `transformers`, with random weights."""

import torch
import transformers as hf

VOCABULARY = 200
_LAYERS = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4}
_LAYERS |= {"intermediate_size": 48}
_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def text(batch=2, length=20):
    """Tokens, of which the first row starts with padding."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, :2] = 0
    return {"input_ids": torch.randint(3, VOCABULARY, (batch, length)), "attention_mask": mask}


def images(batch=2, side=32):
    return {"pixel_values": torch.randn(batch, 3, side, side)}


def bert(**options):
    config = hf.BertConfig(**_LAYERS, **_TOKENS, **options)
    return hf.BertForMaskedLM(config), text()


def gpt2(**options):
    config = hf.GPT2Config(n_layer=2, n_embd=32, n_head=4, **_TOKENS, **options)
    return hf.GPT2LMHeadModel(config), text()


def llama():
    """As SmolLM2: rotary positions, and heads that share their keys."""
    config = hf.LlamaConfig(**_LAYERS, **_TOKENS, num_key_value_heads=2)
    return hf.LlamaForCausalLM(config), text()


def vit():
    config = hf.ViTConfig(**_LAYERS, image_size=32, patch_size=8)
    return hf.ViTForImageClassification(config), images()


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    return hf.ResNetForImageClassification(config), images()


def whisper():
    halves = {"layers": 1, "attention_heads": 4, "ffn_dim": 48}
    options = {f"{half}_{k}": v for half in ("encoder", "decoder") for k, v in halves.items()}
    options |= {"max_source_positions": 24, "num_mel_bins": 8, "decoder_start_token_id": 1}
    config = hf.WhisperConfig(d_model=32, begin_suppress_tokens=None, **options, **_TOKENS)
    inputs = {"input_features": torch.randn(2, 8, 48), "decoder_input_ids": text(2, 5)["input_ids"]}
    return hf.WhisperForConditionalGeneration(config), inputs


ARCHITECTURES = {x.__name__: x for x in (bert, gpt2, llama, vit, resnet, whisper)}
