"""Tiny random models of many architectures, each with its input."""

import functools
import warnings

import torch

WIDTH, WIDE = 16, 40
_DRAW = torch.Generator().manual_seed(0)
TOKENS = torch.randint(3, 50, (2, 8), generator=_DRAW)
IMAGES = torch.randn(2, 3, 32, 32, generator=_DRAW)


def _each(names, value):
    return dict.fromkeys(names.split(), value)


# A config gets those of these that it has.
_SMALL = {
    **_each("hidden_size d_model n_embd dim embedding_size word_embed_proj_dim emb_dim", WIDTH),
    **_each("intermediate_size ffn_dim d_ff n_inner hidden_dim ffn_hidden_size", WIDE),
    **_each("encoder_ffn_dim decoder_ffn_dim intermediate_size_mlp", WIDE),
    **_each("moe_intermediate_size shared_expert_intermediate_size", 24),
    **_each("num_hidden_layers n_layer n_layers num_layers num_decoder_layers", 2),
    **_each("encoder_layers decoder_layers num_experts_per_tok", 2),
    **_each("num_attention_heads n_head n_heads num_heads num_key_value_heads num_kv_heads", 2),
    **_each("encoder_attention_heads decoder_attention_heads", 2),
    **_each("num_local_experts num_experts n_routed_experts", 4),
    **_each("head_dim d_kv q_lora_rank o_lora_rank", 8),
    **_each("pad_token_id decoder_start_token_id", 0),
    **_each("bos_token_id cls_token_id", 1),
    **_each("eos_token_id sep_token_id", 2),
    **{"vocab_size": 50, "image_size": 32, "patch_size": 8, "rotary_dim": 4},
}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2, "patch_size": 4}
_SETTINGS = {
    "convnext": _STAGES,
    "convnextv2": _STAGES,
    "swin": {
        "embed_dim": 8,
        "depths": [1, 1],
        "num_heads": [2, 2],
        "window_size": 2,
        "patch_size": 4,
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "whisper": {"num_mel_bins": 3, "max_source_positions": 16},
    "gpt_oss": {"swiglu_limit": 0.5},
    "deepseek_v4": {
        "swiglu_limit": 0.5,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "o_groups": 2,
        "partial_rotary_factor": 0.5,
    },
    "t5 v1.1": {"feed_forward_proj": "gated-gelu"},
}
_TEXT = """albert apertus bert bloom camembert cohere data2vec-text deepseek_v4 nanochat
    deberta deberta-v2 distilbert
    electra ernie exaone4 falcon gemma gemma2 gemma3_text glm gpt2 gpt_bigcode gpt_neo gpt_neox gptj
    gpt_oss granite clip_text_model
    llama mistral mixtral modernbert mpnet mpt nemotron olmo olmo2 olmoe opt phi phi3 qwen2
    qwen2_moe qwen3 qwen3_moe roberta smollm3 stablelm starcoder2 xglm xlm-roberta"""
_SEQUENCE_TO_SEQUENCE = ["bart", "mbart", "t5", "t5 v1.1", "whisper"]
_VISION = "beit clip_vision_model convnext convnextv2 deit dinov2 siglip_vision_model swin vit"

_VIT = {"img_size": 32, "embed_dim": WIDTH, "depth": 2, "num_heads": 2}
_PYRAMID = {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 16)}
_TIMM = {
    "vit_tiny_patch16_224": _VIT,
    "deit3_small_patch16_224": _VIT,
    "beit_base_patch16_224": _VIT,
    "eva02_tiny_patch14_224": {**_VIT, "patch_size": 8},
    "convnext_tiny": _PYRAMID,
    "convnext_atto": _PYRAMID,
    "poolformer": {},
    "poolformerv2": {},
    "mlp_mixer": {},
    "test_resnet": {},
    "test_efficientnet": {},
}


def _transformers(name):
    import transformers

    if name == "dac":
        sizes = {"encoder_hidden_size": 4, "decoder_hidden_size": 16, "codebook_size": 8}
        config = transformers.DacConfig(**sizes, downsampling_ratios=[2, 2], n_codebooks=2)
        return transformers.DacModel(config).decoder, [IMAGES[:, 0, :WIDTH]], {}
    kind = transformers.CONFIG_MAPPING[name.split()[0]]
    fields = vars(kind())
    small = {key: value for key, value in _SMALL.items() if key in fields}
    model = transformers.AutoModel.from_config(kind(**{**small, **_SETTINGS.get(name, {})}))
    if name in _SEQUENCE_TO_SEQUENCE:
        return (
            model,
            [IMAGES[:, :, 0] if name == "whisper" else TOKENS],
            {"decoder_input_ids": TOKENS},
        )
    return model, [IMAGES if name in _VISION.split() else TOKENS], {}


def _timm(name):
    import timm

    if name.startswith("poolformer"):  # Their named models take no other sizes.
        activation = {"mlp_act": torch.nn.GELU} if name == "poolformer" else {}
        return timm.models.MetaFormer(num_classes=5, **_PYRAMID, **activation), [IMAGES], {}
    if name == "mlp_mixer":
        return (
            timm.models.MlpMixer(5, 32, patch_size=8, num_blocks=2, embed_dim=WIDTH),
            [IMAGES],
            {},
        )
    return timm.create_model(name, num_classes=5, **_TIMM[name]), [IMAGES], {}


def _diffusers(name):
    import diffusers

    steps, text = torch.tensor([1, 2]), IMAGES[:, 0, :5, :WIDTH]
    heads = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1}
    if name == "DiT":
        sizes = {"in_channels": 3, "sample_size": 32, "patch_size": 8, "num_embeds_ada_norm": 5}
        return diffusers.DiTTransformer2DModel(**heads, **sizes), [IMAGES, steps, steps], {}
    if name == "Flux":
        sizes = {"in_channels": WIDTH, "joint_attention_dim": WIDTH, "pooled_projection_dim": WIDTH}
        model = diffusers.FluxTransformer2DModel(
            **heads, **sizes, num_single_layers=1, axes_dims_rope=(2, 2, 4)
        )
        return model, [text, text, text[:, 0], steps, torch.zeros(5, 3), torch.zeros(5, 3)], {}
    model = diffusers.UNet2DConditionModel(
        in_channels=3,
        down_block_types=["CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D"],
        block_out_channels=[WIDTH],
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=WIDTH,
    )
    return model, [IMAGES[:, :, :8, :8], steps, text], {}


_BUILDERS = {"transformers": _transformers, "timm": _timm, "diffusers": _diffusers}
ARCHITECTURES = [
    *(
        ("transformers", name)
        for name in sorted([*_TEXT.split(), *_SEQUENCE_TO_SEQUENCE, *_VISION.split(), "dac"])
    ),
    *(("timm", name) for name in _TIMM),
    *(("diffusers", name) for name in ("DiT", "Flux", "UNet")),
]


def build(library, name):
    """A model in eval mode, and a function that gives such a model's output."""
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model, arguments, keywords = _BUILDERS[library](name)
    with torch.no_grad():
        for parameter in model.parameters():  # large enough for the activation to matter
            parameter += 0.2 * torch.randn_like(parameter)
    return model.eval(), functools.partial(_output, arguments, keywords)


def _output(arguments, keywords, model):
    output = model(*arguments, **keywords)
    return output if isinstance(output, torch.Tensor) else output[0]
