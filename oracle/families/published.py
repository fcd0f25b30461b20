"""The published models' sizes, with the types of a common download of each."""

import vocabulary
from families.base import Family
from families.deepseek4 import DeepSeek4
from families.gemma4 import Gemma4
from families.glm5next import Glm5Next
from families.nemotron import Nemotron
from families.qwen4exp import Qwen4Exp
from families.timed import Gemma3, GptOss, Qwen3Moe
from spec import Experts, Latents


def typed(**patterns: str) -> tuple[tuple[str, str], ...]:
    """Builds `Spec.exceptions` from the patterns of tensor names that each packing applies to."""
    return tuple((pattern, packing) for packing, each in patterns.items() for pattern in each.split())


PUBLISHED: dict[str, Family] = {
    "gpt-oss-20b": GptOss(
        packing="mxfp4",
        exceptions=typed(mxfp4="*_exps.*", q8_0="*"),
        layers=24,
        hidden=2880,
        ffn=2880,
        vocab=201088,
        context=131072,
        heads=64,
        kv_heads=8,
        head_dim=64,
        window=128,
        experts=Experts(32, 4, 2880),
    ),
    "qwen3-30b-a3b": Qwen3Moe(
        packing="q4_k",
        exceptions=typed(q6_k="output.* blk.*[02468].attn_v.* blk.*[02468].ffn_down_exps.*"),
        layers=48,
        hidden=2048,
        ffn=6144,
        vocab=151936,
        context=262144,
        heads=32,
        kv_heads=4,
        head_dim=128,
        experts=Experts(128, 8, 768),
    ),
    "gemma-3-12b": Gemma3(
        packing="q4_k",
        exceptions=typed(q6_k="token_embd.* blk.*[02468].attn_v.* blk.*[02468].ffn_down.*"),
        layers=48,
        hidden=3840,
        ffn=15360,
        vocab=262208,
        context=131072,
        heads=16,
        kv_heads=8,
        head_dim=256,
        window=1024,
    ),
    "deepseek-v4-flash": DeepSeek4(
        packing="mxfp4",
        exceptions=typed(f32="*hc_*", mxfp4="*_exps.*", q8_0="*"),
        pattern="WW" + "SH" * 21,
        layers=43,
        hidden=4096,
        vocab=129280,
        context=1 << 20,
        heads=64,
        head_dim=512,
        rope=64,
        query_rank=1024,
        groups=8,
        output_rank=1024,
        window=128,
        index_heads=64,
        index_dim=128,
        top_k=512,
        experts=Experts(256, 6, 2048),
        hash_layers=3,
        clamp=10.0,
    ),
    "glm-5.3-flash": Glm5Next(
        packing="iq2_xs",
        exceptions=typed(
            q3_k="blk.45.ffn_down_exps.*",
            q2_k="blk.45.*_exps.*",
            iq3_xxs="*.ffn_down_exps.*",
            iq2_xs="*_exps.*",
            q8_0="*.hc_* *.ssm_* *.indexer* *.attn_?_b.* *.attn_kv_a_mqa.* *.nextn.*",
            q6_k="*.ffn_down* *.attn_[kv].*",
            q4_k="output.*",
            q5_k="*",
        ),
        pattern="KKKA",
        layers=45,
        hidden=4096,
        ffn=12288,
        vocab=154880,
        context=1 << 20,
        heads=64,
        head_dim=256,
        state=128,
        latents=Latents(1536, 512, 0, 32, 128, top_k=2048),
        experts=Experts(288, 8, 2048, dense_layers=3),
        clamp=10.0,
        mtp=True,
    ),
    "qwen3.8-flash-next": Qwen4Exp(
        packing="iq3_s",
        exceptions=typed(
            iq4_nl="per_layer_* *.ffn_down_exps.*", iq3_s="*_exps.*", bf16="*.indexer.*", q6_k="output.*", q8_0="*"
        ),
        pattern="DDDA",
        layers=48,
        hidden=2560,
        ffn=640,
        vocab=248320,
        padding=271,
        context=262144,
        heads=24,
        head_dim=256,
        key_heads=16,
        value_heads=48,
        state=128,
        rank=320,
        index_dim=128,
        top_k=2048,
        experts=Experts(512, 10, 640),
        ngram_heads=8,
        ngram_rows=20_000_000,
        ngram_stop=vocabulary.BOS,
    ),
    # In Q4_K_M, rows that are not whole blocks of 256 fall back from Q4_K to Q5_0, and from Q6_K to Q8_0.
    "nemotron-3.5-lightning": Nemotron(
        packing="q4_k",
        exceptions=typed(
            q4_k="*.ssm_out.* *.attn_output.*", q8_0="output.* blk.*[13579].ffn_down* *.attn_v.*", q5_0="*"
        ),
        pattern="MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME",
        layers=52,
        hidden=2688,
        ffn=3712,
        vocab=131072,
        context=1 << 20,
        heads=32,
        head_dim=128,
        mamba_heads=64,
        mamba_dim=64,
        groups=8,
        state=128,
        experts=Experts(128, 6, 1856),
        mtp=True,
    ),
    "gemma-4-26b": Gemma4(
        packing="q4_k",
        exceptions=typed(q8_0="blk.*[02468].ffn_down*", q5_0="*.ffn_down*", q6_k="token_embd.* blk.*[02468].attn_v.*"),
        pattern="WWWWWG",
        layers=30,
        hidden=2816,
        ffn=2112,
        vocab=262144,
        context=262144,
        heads=16,
        kv_heads=8,
        head_dim=256,
        global_kv_heads=2,
        global_dim=512,
        window=1024,
        experts=Experts(128, 8, 704),
        cap=30.0,
    ),
}
