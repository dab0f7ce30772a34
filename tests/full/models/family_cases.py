"""Seeded small configs of every family, with each field varied, and their Transformers modules."""

import json
import random

import torch
import transformers

ACTIVATIONS = """gelu gelu_new gelu_fast gelu_python gelu_accurate gelu_pytorch_tanh silu swish relu
    relu6 tanh sigmoid mish hardswish leaky_relu linear""".split()
SCALINGS = [
    None,
    {"type": "linear", "factor": 3.0},
    {
        **{"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 24},
        **{"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    },
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    {"type": "yarn", "factor": 2.0, "beta_fast": 8, "beta_slow": 2, "truncate": False},
    {"rope_type": "yarn", "factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5},
    {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.5},
]
NAMES = {
    **{"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"},
    **{"distilbert": "DistilBert", "vit": "ViT", "dinov2": "Dinov2", "gpt2": "GPT2"},
    **{"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"},
}
ENCODERS, IMAGES = ("bert", "roberta", "xlm-roberta", "distilbert"), ("vit", "dinov2")
DECODERS = [kind for kind in NAMES if kind not in ENCODERS + IMAGES]
VOCAB, ABSENT = 23, object()


def _encoder(pick, kind, seed):
    task = ("Model", "ForSequenceClassification", "ForTokenClassification", "ForMaskedLM")[seed % 4]
    fields = {"vocab_size": VOCAB, "max_position_embeddings": pick(16, 20)}
    fields |= {"pad_token_id": pick(ABSENT, 0, 3), "num_labels": pick(ABSENT, 1, 3)}
    if kind == "distilbert":
        return task, fields | {
            pick("dim", "hidden_size"): 12,
            pick("n_layers", "num_hidden_layers"): pick(1, 2),
            pick("n_heads", "num_attention_heads"): pick(1, 3),
            "hidden_dim": pick(7, 20),
            "activation": pick(ABSENT, *ACTIVATIONS),
            "sinusoidal_pos_embds": pick(False, True),
            "layer_norm_eps": 0.5,  # which it ignores
        }
    return task, fields | _sizes(pick) | {
        "type_vocab_size": pick(ABSENT, 1, 3),
        "layer_norm_eps": pick(ABSENT, 0.1),
        "classifier_dropout": pick(ABSENT, None, 0.3),
    }


def _sizes(pick):
    return {
        **{"hidden_size": pick(8, 16), "intermediate_size": pick(7, 20)},
        **{"num_hidden_layers": pick(1, 2), "num_attention_heads": pick(1, 2, 4)},
        "hidden_act": pick(ABSENT, *ACTIVATIONS),
    }


def _image(pick, kind, seed):
    fields = _sizes(pick) | {"image_size": pick(8, 9), "patch_size": pick(2, 4)}
    fields |= {"num_channels": pick(ABSENT, 1), "qkv_bias": pick(ABSENT, False)}
    fields |= {"layer_norm_eps": pick(ABSENT, 0.1), "num_labels": pick(ABSENT, 3)}
    fields |= {"head_dim": pick(ABSENT, ABSENT, 6)}
    if kind == "vit":
        fields |= {"pooler_act": pick(ABSENT, "relu"), "pooler_output_size": pick(ABSENT, 5)}
        fields |= {"image_size": [8, 6], "patch_size": [4, 2]} if seed == 2 else {}
    else:
        fields |= {"mlp_ratio": pick(ABSENT, 1, 3), "use_swiglu_ffn": seed >= 2}
        fields |= {"use_mask_token": pick(ABSENT, False), "drop_path_rate": pick(ABSENT, 0.2)}
    return ("Model", "ForImageClassification")[seed % 2], fields


def _llama(pick, kind, seed):
    fields = _sizes(pick) | {"vocab_size": VOCAB, "max_position_embeddings": 96}
    fields |= {"num_attention_heads": 4, "num_key_value_heads": pick(1, 2, 4)}
    fields |= {"num_hidden_layers": 2, "head_dim": pick(8, 12) if seed else ABSENT}
    fields |= {"rms_norm_eps": pick(ABSENT, 0.1), "tie_word_embeddings": pick(ABSENT, False, True)}
    fields |= {"attention_bias": pick(ABSENT, True), "mlp_bias": pick(ABSENT, True)}
    fields |= {
        "pad_token_id": pick(ABSENT, None, 3, -1),
        "sliding_window": pick(ABSENT, None, 2, 3, 4),
    }
    if kind.startswith("qwen"):
        fields |= {"use_sliding_window": seed > 0, "max_window_layers": pick(ABSENT, 0, 1, 1)}
        if seed == 3:
            fields |= {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}
    scaling, base = (
        SCALINGS[(seed + 2 * len(kind) + ord(kind[-1])) % len(SCALINGS)],
        pick(50.0, 1e3),
    )
    if pick(False, True):
        return "ForCausalLM", fields | {"rope_scaling": scaling, "rope_theta": pick(ABSENT, base)}
    return "ForCausalLM", fields | {"rope_parameters": {"rope_theta": base, **(scaling or {})}}


def _gpt2(pick, kind, seed):
    return "LMHeadModel", {
        **{"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 0, "n_positions": pick(16, 20)},
        **{"n_embd": 12, "n_layer": pick(1, 2), pick("n_head", "num_attention_heads"): pick(1, 3)},
        "layer_norm_epsilon": pick(ABSENT, 0.1),
        "activation_function": pick(ABSENT, "gelu_fast"),
    }


def draw(kind, seed):
    """The fields of a `config.json`."""
    rng = random.Random(f"{kind} {seed}")
    family = _encoder if kind in ENCODERS else _image if kind in IMAGES else _llama
    task, fields = (_gpt2 if kind == "gpt2" else family)(lambda *xs: rng.choice(xs), kind, seed)
    fields = {name: value for name, value in fields.items() if value is not ABSENT}
    return fields | {"model_type": kind, "architectures": [NAMES[kind] + task]}


def publish(folder, fields, **options):
    """A module with no weight left at a special value, saved with exactly this config."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(fields))
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    module = getattr(transformers, fields["architectures"][0])(config).eval()
    for name, tensor in module.named_parameters():
        is_gain = "norm" in name.lower() or ".ln_" in name
        tensor.data.uniform_(*((0.5, 1.5) if is_gain and "weight" in name else (-0.6, 0.6)))
    module.save_pretrained(folder, **options)
    (folder / "config.json").write_text(json.dumps(fields))
    return module


def reopened(folder):
    """What Transformers makes of a folder, which must hold all of its weights and no others."""
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    module, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    missing = [key for key in report["missing_keys"] if not key.startswith("pooler.")]
    assert not (missing or report["unexpected_keys"] or report["mismatched_keys"])
    return module


def output(module, *inputs, **keywords):
    """The logits, or the features of a model that has no head or only that of pre-training."""
    module = module.base_model if "MaskedLM" in type(module).__name__ else module
    keywords = {name: torch.tensor(x) for name, x in keywords.items()}
    found = module(*map(torch.tensor, inputs), **keywords)
    return torch.stack(found[:2], -1) if "start_logits" in found else found[0]
