"""The configs of small models, by `model_type`."""

_TEXT = {"vocab_size": 2000, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 6, "head_dim": 32}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
_LATENT = {"q_lora_rank": 64, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32}
_LATENT |= {"head_dim": 16, "num_key_value_heads": 4, "first_k_dense_replace": 2, "n_group": 2, "topk_group": 1}
_TOWER = {"hidden_size": 64, "intermediate_size": 128}
_ROTATION = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [4, 6, 6]}}
_QWEN_VL = {"text_config": _TEXT | _ROTATION, "vision_config": _TOWER | {"depth": 2, "out_hidden_size": 128}}

FAMILIES = {
    "llama": _TEXT,
    "qwen3": _TEXT,
    "qwen3_moe": _TEXT | _EXPERTS | {"num_experts": 8},
    "mixtral": _TEXT | {"num_local_experts": 4},
    "gpt_oss": _TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": _TEXT | _EXPERTS | _LATENT | {"n_routed_experts": 8},
    "gemma3": {
        "text_config": _TEXT | {"sliding_window": 128},
        "vision_config": _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2},
    },
    "qwen2_5_vl": _QWEN_VL,
    "qwen3_vl": _QWEN_VL,
}
