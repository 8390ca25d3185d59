"""Undoes what llama.cpp's converter does to GLM-5.3-Flash."""

import torch
from loader import Loader
from recorder import Recorder
from stored import Stored
from transformers import Glm5NextTextConfig, Glm5NextTextModel


def load(stored: Stored, recorder: Recorder) -> torch.nn.Module:
    config = configure(stored)
    model = Glm5NextTextModel(config)
    loader = Loader(model, stored, recorder)
    loader.copy("embed_tokens.weight", "token_embd.weight")
    loader.copy("norm.weight", "output_norm.weight")
    for layer, kind in enumerate(config.layer_types):
        loader.enter_layer(layer)
        loader.copy("input_layernorm.weight", "attn_norm.weight")
        loader.copy("post_attention_layernorm.weight", "ffn_norm.weight")
        for half in ("attn", "ffn"):
            loader.matrix(f"{half}_hc.fn", f"hc_{half}_fn")
            loader.copy(f"{half}_hc.base", f"hc_{half}_base.weight")
            loader.copy(f"{half}_hc.scale", f"hc_{half}_scale.weight")
        if kind == "linear_attention":
            kda(loader)
        else:
            attention(loader)
            record_heads(loader, model.layers[layer].self_attn)
            if config.indexer_types[layer] == "full":
                indexer(loader)
        if config.mlp_layer_types[layer] == "dense":
            loader.mlp("mlp", "")
        else:
            loader.experts()
            loader.copy("mlp.gate.e_score_correction_bias", "exp_probs_b.bias")
            loader.mlp("mlp.shared_experts", "_shexp")
    loader.check_all_set()
    return model


def configure(stored: Stored) -> Glm5NextTextConfig:
    key = stored.key
    layers = key("block_count")
    dense_layers = key("leading_dense_block_count")
    heads = key("attention.head_count")
    return Glm5NextTextConfig(
        vocab_size=stored.shape("token_embd.weight")[0],
        pad_token_id=None,
        hidden_size=key("embedding_length"),
        num_hidden_layers=layers,
        layer_types=[
            "indexed_attention" if count else "linear_attention"
            for count in key("attention.head_count_kv")
        ],
        rms_norm_eps=key("attention.layer_norm_rms_epsilon"),
        num_attention_heads=heads,
        num_key_value_heads=heads,
        q_lora_rank=key("attention.q_lora_rank"),
        kv_lora_rank=key("attention.kv_lora_rank"),
        qk_nope_head_dim=key("attention.key_length_mla"),
        v_head_dim=key("attention.value_length_mla"),
        index_n_heads=key("attention.indexer.head_count"),
        index_head_dim=key("attention.indexer.key_length"),
        index_topk=key("attention.indexer.top_k"),
        index_kpool=key("attention.indexer.kpool"),
        indexer_types=[
            "full" if is_own else "shared" for is_own in key("attention.indexer.types")
        ],
        linear_num_heads=heads,
        linear_head_dim=key("kda.head_dim"),
        linear_conv_kernel_dim=key("ssm.conv_kernel"),
        linear_lower_bound=key("kda.gate_lower_bound"),
        hc_mult=key("hyper_connection.count"),
        hc_eps=key("hyper_connection.epsilon"),
        hc_sinkhorn_iters=key("hyper_connection.sinkhorn_iterations"),
        mlp_layer_types=["dense"] * dense_layers + ["sparse"] * (layers - dense_layers),
        intermediate_size=key("feed_forward_length"),
        moe_intermediate_size=key("expert_feed_forward_length"),
        n_routed_experts=key("expert_count"),
        n_shared_experts=key("expert_shared_count"),
        num_experts_per_tok=key("expert_used_count"),
        routed_scaling_factor=key("expert_weights_scale"),
        norm_topk_prob=key("expert_weights_norm"),
        swiglu_limit=key("swiglu_clamp_exp")[0],
        attn_implementation="eager",
        experts_implementation="eager",
    )


def kda(loader: Loader) -> None:
    kinds = {
        "q_proj": "attn_q",
        "k_proj": "attn_k",
        "v_proj": "attn_v",
        "b_proj": "ssm_beta",
        "forget_gate.f_a_proj": "ssm_f_a",
        "forget_gate.f_b_proj": "ssm_f_b",
        "g_a_proj": "ssm_g_a",
        "g_b_proj": "ssm_g_b",
        "o_proj": "attn_output",
    }
    loader.modules("self_attn", kinds)
    taps = [loader.take(f"ssm_conv1d_{letter}.weight") for letter in "qkv"]
    loader.put("self_attn.conv1d.weight", torch.cat(taps))
    loader.put("self_attn.forget_gate.A_log", (-loader.take("ssm_a")).log())
    loader.copy("self_attn.forget_gate.dt_bias", "ssm_dt.bias")
    loader.copy("self_attn.o_norm.weight", "ssm_norm.weight")


def attention(loader: Loader) -> None:
    kinds = {
        "q_a_proj": "attn_q_a",
        "q_b_proj": "attn_q_b",
        "kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "o_proj": "attn_output",
    }
    loader.modules("self_attn", kinds)
    loader.copy("self_attn.q_a_layernorm.weight", "attn_q_a_norm.weight")
    loader.copy("self_attn.kv_a_layernorm.weight", "attn_kv_a_norm.weight")
    per_head = [loader.take("attn_k_b.weight").mT, loader.take("attn_v_b.weight")]
    loader.put("self_attn.kv_b_proj.weight", torch.cat(per_head, dim=1).flatten(0, 1))


def record_heads(loader: Loader, attention: torch.nn.Module) -> None:
    """In llama.cpp, `attn_k_b` reads the queries and `attn_v_b` the attended latents."""
    key_name = loader.name("attn_k_b.weight")
    value_name = loader.name("attn_v_b.weight")
    outputs: dict[torch.nn.Module, torch.Tensor] = {}

    def keep(module: torch.nn.Module, _inputs: object, output: torch.Tensor) -> None:
        outputs[module] = output

    def record(_module: object, _inputs: object, output: list[torch.Tensor]) -> None:
        shares = output[1]  # (chunks, heads, tokens, tokens)
        heads = shares.shape[1]
        queries = outputs[attention.q_b_proj].chunk(heads, dim=-1)
        latents = outputs[attention.kv_a_layernorm]
        for head in range(heads):
            loader.recorder.add(key_name, head, queries[head])
            loader.recorder.add(value_name, head, shares[:, head] @ latents)

    attention.q_b_proj.register_forward_hook(keep)
    attention.kv_a_layernorm.register_forward_hook(keep)
    attention.register_forward_hook(record)


def indexer(loader: Loader) -> None:
    prefix = "self_attn.indexer"
    kinds = {
        "wq_b": "indexer.attn_q_b",
        "wk": "indexer.attn_k",
        "weights_proj": "indexer.proj",
    }
    loader.modules(prefix, kinds)
    for part in ("weight", "bias"):
        loader.copy(f"{prefix}.k_norm.{part}", f"indexer.k_norm.{part}")
    loader.matrix(f"{prefix}.index_kpool_compress_gate", "indexer_compressor_gate")
    loader.copy(f"{prefix}.index_kpool_compress_ape", "indexer_compressor_ape.weight")
