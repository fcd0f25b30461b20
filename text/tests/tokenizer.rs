//! Tokenizers from both containers give the ids of Python's `tokenizers`, `sentencepiece` and `tiktoken`, and decode them again.

mod support;

use proptest::prelude::*;
use serde_json::{Value, json};
use support::{assert_refused, byte_level, fixture, from_folder, from_gguf, gemma, json};
use tensorweld_formats::testing::Gguf;
use tensorweld_text::{Detokenizer, Tokenizer};

fn gguf(file: Gguf) -> Tokenizer {
    from_gguf(file, Tokenizer::open).unwrap()
}

fn folder(tokenizer: Value, beside: &[(&str, Value)]) -> Tokenizer {
    from_folder(&[&[("tokenizer.json", tokenizer)], beside].concat(), Tokenizer::open).unwrap()
}

fn sentencepiece() -> Gguf {
    Gguf::load(fixture("sentencepiece.gguf"))
}

/// The files of a folder that has the byte-level vocabulary as Kimi's has its own.
fn kimi_files() -> [(&'static str, Value); 2] {
    let added = json("byte-level.json")["added_tokens"].take();
    let added: Value = added.as_array().unwrap().iter().map(|token| (token["id"].to_string(), token.clone())).collect();
    let ranks = std::fs::read_to_string(fixture("tiktoken.model")).unwrap();
    let config = json!({"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added});
    [("tiktoken.model", ranks.into()), ("tokenizer_config.json", config)]
}

/// Each awkward text, with its ids from the list at `pointer`.
fn cases(pointer: &str) -> Vec<(String, Vec<u32>)> {
    let all = json("ids.json");
    let texts: Vec<String> = serde_json::from_value(all["texts"].clone()).unwrap();
    let ids: Vec<Option<Vec<u32>>> = serde_json::from_value(all.pointer(pointer).unwrap().clone()).unwrap();
    texts.into_iter().zip(ids).filter_map(|(text, ids)| Some((text, ids?))).collect()
}

fn assert_encodes(tokenizer: &Tokenizer, pointer: &str) {
    for (text, ids) in cases(pointer) {
        assert_eq!(tokenizer.encode(&text).unwrap(), ids, "{pointer}: {text:?}");
    }
}

fn id(tokenizer: &Tokenizer, text: &str) -> u32 {
    let ids = tokenizer.encode(text).unwrap();
    assert_eq!(ids.len(), 1, "{text:?} is not one token");
    ids[0]
}

fn decode(tokenizer: &Tokenizer, mut decoder: Detokenizer, ids: &[u32]) -> String {
    ids.iter().map(|&id| decoder.push(tokenizer, id)).collect::<String>() + &decoder.finish()
}

#[test]
fn every_pre_tokenizer_gives_the_original_ids() {
    for name in json("ids.json")["byte_level"].as_object().unwrap().keys().map(String::as_str) {
        assert_encodes(&gguf(byte_level().set("tokenizer.ggml.pre", name)), &format!("/byte_level/{name}"));
    }
    for (name, same) in [
        ("glm4", "llama-bpe"),
        ("deepseek-v3", "joyai-llm"),
        ("tekken", "pixtral"),
        ("deepseek-r1-qwen", "qwen2"),
        ("lfm2", "llama-bpe"),
        ("refact", "smollm"),
    ] {
        assert_encodes(&gguf(byte_level().set("tokenizer.ggml.pre", name)), &format!("/byte_level/{same}"));
    }
    assert_encodes(&gguf(byte_level().remove("tokenizer.ggml.pre")), "/byte_level/gpt-2");
}

#[test]
fn a_sentencepiece_vocabulary_gives_the_original_ids() {
    assert_encodes(&gguf(sentencepiece()), "/sentencepiece");
    assert_encodes(&gguf(sentencepiece().remove("tokenizer.ggml.scores")), "/sentencepiece");
}

#[test]
fn kimi_merges_in_the_order_of_its_ids_from_either_container() {
    let without_merges = byte_level().set("tokenizer.ggml.pre", "kimi-k2").remove("tokenizer.ggml.merges");
    assert_encodes(&gguf(without_merges), "/byte_level/kimi-k2");
    let tokenizer = from_folder(&kimi_files(), Tokenizer::open).unwrap();
    assert_encodes(&tokenizer, "/byte_level/kimi-k2");
    assert!(tokenizer.is_end(id(&tokenizer, "<|im_end|>")));
    let ids = tokenizer.encode_with_bos("<|im_start|><think> 盆é\n").unwrap();
    assert_eq!(decode(&tokenizer, Detokenizer::starting(&tokenizer), &ids), "<think> 盆é\n");
}

#[test]
fn an_unusable_tiktoken_model_is_refused_by_its_cause() {
    let config = |added: Value| json!({"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added});
    for (file, contents, cause) in [
        (0, json!("IQ== 0\n!? 1\n"), "line 2 of tiktoken.model"),
        (0, json!("IQ== 0\nIg== 7\n"), "the id 1"),
        (1, json!({"tokenizer_class": "QWenTokenizer"}), "QWenTokenizer"),
        (1, config(json!({"5": {"content": "[EOS]"}})), "added token 5"),
        (1, config(json!({"4294967295": {"content": "[EOS]"}})), "added token 4294967295"),
    ] {
        let mut files = kimi_files();
        files[file].1 = contents;
        assert_refused(from_folder(&files, Tokenizer::open), cause);
    }
}

#[test]
fn phi_3_strips_white_space_after_its_added_tokens() {
    assert_encodes(&gguf(sentencepiece().set("general.architecture", "phi3")), "/phi3");
}

#[test]
fn mistral_adds_a_space_only_at_the_very_start() {
    let vocabulary = json("sentencepiece.json")["model"]["vocab"].take();
    let tokens = vocabulary.as_object().unwrap().keys().map(|token| if token == "</s>" { "[INST]" } else { token });
    let tokenizer = gguf(sentencepiece().set("tokenizer.ggml.tokens", Vec::from_iter(tokens)));
    for (text, ids) in cases("/mistral") {
        assert_eq!(tokenizer.encode(&text.replace("</s>", "[INST]")).unwrap(), ids, "{text:?}");
    }
}

#[test]
fn gemma_3_takes_runs_of_white_space_whole_and_decodes_them_as_spaces() {
    let tokenizer = gguf(Gguf::load(fixture("gemma3.gguf")));
    assert_encodes(&tokenizer, "/gemma3");
    for (text, ids) in cases("/gemma3") {
        assert_eq!(decode(&tokenizer, Detokenizer::starting(&tokenizer), &ids), text);
    }

    let mut file = json("gemma4.json");
    let id = file["model"]["vocab"]["▁▁"].as_u64().unwrap();
    let mut added = file["added_tokens"][0].clone();
    added["id"] = id.into();
    added["content"] = "▁▁".into();
    added["special"] = false.into();
    file["added_tokens"].as_array_mut().unwrap().push(added);
    assert_eq!(folder(file, &[]).bytes(id as u32), b"  ");
}

#[test]
fn gemma_merges_by_rank_and_adds_no_space() {
    assert_encodes(&gguf(gemma()), "/gemma4");
    assert_encodes(&gguf(gemma().remove("tokenizer.ggml.add_space_prefix")), "/gemma4");
    assert_encodes(&gguf(gemma().set("tokenizer.ggml.model", "gpt2").set("tokenizer.ggml.pre", "gemma4")), "/gemma4");
    assert_encodes(&folder(json("gemma4.json"), &[]), "/gemma4");
}

#[test]
fn tokenizer_json_is_followed_but_never_truncates() {
    let mut truncating = json("byte-level.json");
    truncating["truncation"] = json!({"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0});
    assert_encodes(&folder(truncating, &[]), "/byte_level/qwen35");
    assert_encodes(&folder(json("sentencepiece.json"), &[]), "/sentencepiece");
}

#[test]
fn bos_opens_a_text_once_and_only_where_the_model_wants_it() {
    let opening = |tokenizer: &Tokenizer, text: &str| {
        let with = tokenizer.encode_with_bos(text).unwrap();
        with.strip_suffix(&tokenizer.encode(text).unwrap()[..]).unwrap().to_vec()
    };
    let llama3 = || byte_level().set("tokenizer.ggml.pre", "llama3");
    let bos = id(&gguf(byte_level()), "<|endoftext|>");
    let config = json!({"add_bos_token": true, "bos_token": {"content": "<|endoftext|>"}});

    assert_eq!(opening(&gguf(byte_level()), "a"), [0; 0]);
    assert_eq!(opening(&gguf(byte_level().set("tokenizer.ggml.add_bos_token", true)), "a"), [bos]);
    assert_eq!(opening(&gguf(llama3()), "a"), [bos]);
    assert_eq!(opening(&gguf(llama3()), "<|endoftext|>a"), [0; 0]);
    assert_eq!(opening(&gguf(llama3().set("tokenizer.ggml.add_bos_token", false)), "a"), [0; 0]);
    assert_eq!(opening(&gguf(sentencepiece()), "a"), [1]);
    assert_eq!(opening(&gguf(gemma().set("tokenizer.ggml.add_bos_token", false)), "a"), [2]);
    assert_eq!(opening(&folder(json("sentencepiece.json"), &[]), "a"), [1]);
    assert_eq!(opening(&folder(json("byte-level.json"), &[]), "a"), [0; 0]);
    assert_eq!(opening(&folder(json("byte-level.json"), &[("tokenizer_config.json", config)]), "a"), [bos]);
}

#[test]
fn a_text_is_closed_only_where_the_model_wants_it() {
    let last = |tokenizer: Tokenizer| tokenizer.is_end(tokenizer.encode_with_bos("a").unwrap().pop().unwrap());
    let config = json!({"add_eos_token": true, "eos_token": "</s>"});
    assert!(last(gguf(sentencepiece().set("tokenizer.ggml.add_eos_token", true))));
    assert!(last(folder(json("sentencepiece.json"), &[("tokenizer_config.json", config)])));
    assert!(!last(gguf(sentencepiece())) && !last(folder(json("sentencepiece.json"), &[])));
}

#[test]
fn every_declared_end_token_ends_a_reply() {
    let ends = |tokenizer: &Tokenizer| (0..1000).filter(|&id| tokenizer.is_end(id)).collect::<Vec<_>>();
    let declared = byte_level().set("tokenizer.ggml.eos_token_id", 5).set("tokenizer.ggml.eot_token_id", 7);
    let tokenizer = gguf(declared.set("tokenizer.ggml.eom_token_id", u32::MAX));
    assert_eq!(ends(&tokenizer), [5, 7, id(&tokenizer, "<|endoftext|>"), id(&tokenizer, "<|im_end|>")]);

    let beside = [
        ("config.json", json!({"model_type": "llama", "eos_token_id": 9})),
        ("generation_config.json", json!({"eos_token_id": [11, 12]})),
        ("special_tokens_map.json", json!({"eos_token": "</s>"})),
    ];
    assert_eq!(ends(&folder(json("sentencepiece.json"), &beside)), [2, 9, 11, 12]);
}

#[test]
fn a_family_has_all_its_end_tokens_whichever_one_its_file_names() {
    const NORMAL: i32 = 1;
    const CONTROL: i32 = 3;
    const VISIBLE: i32 = 4;
    /// Each token's text and type, and whether it ends a reply.
    type Tokens = &'static [(&'static str, i32, bool)];
    let glm: Tokens = &[
        ("<|endoftext|>", CONTROL, true),
        ("<|user|>", CONTROL, true),
        ("<|observation|>", CONTROL, true),
        ("<|assistant|>", CONTROL, false),
    ];
    let qwen: Tokens = &[
        ("<|endoftext|>", CONTROL, true),
        ("<|im_end|>", CONTROL, true),
        ("</s>", NORMAL, false),
        ("<|user|>", CONTROL, false),
    ];
    let nemotron: Tokens = &[("</s>", CONTROL, true), ("<|im_end|>", CONTROL, true), ("</tool_call>", VISIBLE, false)];
    let deepseek: Tokens = &[("<｜end▁of▁sentence｜>", CONTROL, true), ("<｜User｜>", CONTROL, false)];
    let gemma: Tokens = &[
        ("<eos>", NORMAL, true),
        ("<turn|>", CONTROL, true),
        ("<|tool_response>", VISIBLE, true),
        ("<tool_call|>", VISIBLE, false),
        ("</s>", VISIBLE, false),
    ];
    let llama: Tokens = &[
        ("<|end_of_text|>", CONTROL, true),
        ("<|eom_id|>", CONTROL, true),
        ("<|eot_id|>", NORMAL, true),
        ("<|python_tag|>", CONTROL, false),
    ];
    let coder: Tokens =
        &[("<|file_sep|>", VISIBLE, true), ("<|end|>", CONTROL, true), ("<|fim_middle|>", CONTROL, false)];
    let harmony: Tokens = &[("<|return|>", CONTROL, true), ("<|call|>", CONTROL, true), ("<|end|>", CONTROL, false)];
    let gemma3: Tokens = &[
        ("<eos>", CONTROL, true),
        ("<end_of_turn>", CONTROL, true),
        ("<start_of_turn>", CONTROL, false),
        ("</s>", VISIBLE, false),
    ];
    let mistral: Tokens = &[("</s>", CONTROL, true), ("[/INST]", CONTROL, false), ("[TOOL_CALLS]", CONTROL, false)];
    let phi: Tokens = &[
        ("<|end|>", CONTROL, true),
        ("<|endoftext|>", CONTROL, true),
        ("<|im_end|>", CONTROL, true),
        ("<|user|>", CONTROL, false),
    ];
    let kimi: Tokens = &[
        ("<|im_end|>", CONTROL, true),
        ("[EOS]", CONTROL, true),
        ("[EOT]", CONTROL, true),
        ("<|im_middle|>", CONTROL, false),
    ];
    let minimax: Tokens = &[("[e~[", CONTROL, true), ("<fim_pad>", CONTROL, true), ("]~b]", CONTROL, false)];
    let granite: Tokens = &[("<|end_of_text|>", CONTROL, true), ("<|end_of_role|>", CONTROL, false)];
    let byte_level = [glm, qwen, nemotron, deepseek, llama, coder, harmony, mistral, phi, kimi, minimax, granite]
        .map(|tokens| ("gpt2", tokens));
    for (model, tokens) in byte_level.into_iter().chain([("gemma4", gemma), ("llama", gemma3)]) {
        // A folder that declares no end token at all has them too.
        let added = (0..).zip(tokens).map(|(id, &(text, kind, _))| {
            json!({"id": id, "content": text, "special": kind == CONTROL, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
        });
        let bpe = json!({"type": "BPE", "vocab": {}, "merges": []});
        let file = json!({"added_tokens": Value::from_iter(added), "decoder": {"type": "ByteFallback"}, "model": bpe});
        let tokenizer = folder(file, &[]);
        for &(text, _, ends) in tokens {
            assert_eq!(tokenizer.is_end(id(&tokenizer, text)), ends, "{text} in a folder");
        }
        // Converters have taken harmony's `<|end|>` for the end of a turn.
        for (named, _) in (0u32..).zip(tokens).filter(|(_, token)| token.2 || token.0 == "<|end|>") {
            let file = Gguf::new("llama")
                .set("tokenizer.ggml.model", model)
                .set("tokenizer.ggml.tokens", Vec::from_iter(tokens.iter().map(|token| token.0)))
                .set("tokenizer.ggml.token_type", Vec::from_iter(tokens.iter().map(|token| token.1)))
                .set("tokenizer.ggml.merges", Vec::<&str>::new());
            let tokenizer = gguf(file.set("tokenizer.ggml.eos_token_id", named));
            for (id, &(text, _, ends)) in (0..).zip(tokens) {
                assert_eq!(tokenizer.is_end(id), ends, "{text}, where token {named} is named");
            }
        }
    }
}

#[test]
fn decoding_gives_the_text_back() {
    for (tokenizer, pointer) in [
        (gguf(byte_level()), "/byte_level/gpt-2"),
        (folder(json("byte-level.json"), &[]), "/byte_level/gpt-2"),
        (gguf(sentencepiece()), "/sentencepiece"),
        (folder(json("sentencepiece.json"), &[]), "/sentencepiece"),
        (gguf(gemma()), "/gemma4"),
        (folder(json("gemma4.json"), &[]), "/gemma4"),
    ] {
        // Special tokens decode to nothing, and a visible space to a plain one.
        for (text, ids) in cases(pointer).iter().filter(|(text, _)| !text.contains("<|") && !text.contains('▁')) {
            assert_eq!(&decode(&tokenizer, Detokenizer::starting(&tokenizer), ids), text);
        }
    }
}

#[test]
fn a_continuation_keeps_its_first_space() {
    let tokenizer = gguf(sentencepiece());
    assert_eq!(decode(&tokenizer, Detokenizer::continuing(), &tokenizer.encode("trees").unwrap()), " trees");
}

#[test]
fn special_tokens_padding_and_unknown_ids_decode_to_nothing() {
    let tokenizer = gguf(byte_level());
    let mut ids = tokenizer.encode("<|im_start|><think>a</think><|im_end|>").unwrap();
    let padding = id(&tokenizer, "</think>") + 1;
    ids.extend([padding, padding + 1, u32::MAX]);
    assert_eq!(decode(&tokenizer, Detokenizer::continuing(), &ids), "<think>a</think>");
}

#[test]
fn a_stream_of_any_bytes_decodes_as_the_whole_would() {
    let tokenizer = gguf(sentencepiece());
    let bytes = prop::sample::select(&b"a\x80\x9f\xa0\xbf\xc3\xe0\xe7\xed\xf0\xf4\xff"[..]);
    proptest!(|(bytes in prop::collection::vec(bytes, 0..12))| {
        // The byte tokens follow the three special ones.
        let ids: Vec<u32> = bytes.iter().map(|&byte| u32::from(byte) + 3).collect();
        prop_assert_eq!(decode(&tokenizer, Detokenizer::continuing(), &ids), String::from_utf8_lossy(&bytes));
    });
    let mut decoder = Detokenizer::continuing();
    assert_eq!(
        "盆".bytes().map(|byte| decoder.push(&tokenizer, u32::from(byte) + 3)).collect::<Vec<_>>(),
        ["", "", "盆"]
    );
}

#[test]
fn unusable_vocabularies_are_refused_by_their_cause() {
    let merges = |merge: &str| byte_level().set("tokenizer.ggml.merges", vec![merge]);
    for (file, cause) in [
        (Gguf::new("llama"), "no vocabulary"),
        (byte_level().set("tokenizer.ggml.model", "rwkv"), "\"rwkv\"; supported are"),
        (byte_level().set("tokenizer.ggml.pre", "viking"), "\"viking\"; supported are qwen35"),
        (byte_level().remove("tokenizer.ggml.merges"), "tokenizer.ggml.merges"),
        (byte_level().set("tokenizer.ggml.token_type", vec![1, 1]), "token_type has 2 entries"),
        (sentencepiece().set("tokenizer.ggml.scores", vec![0.0]), "scores has 1 entries"),
        (gemma().remove("tokenizer.ggml.merges"), "tokenizer.ggml.merges"),
        (merges("ab"), "\"ab\" is not a pair"),
        (merges("Q Q"), "QQ"),
        (merges("<|endoftext|> <|endoftext|>"), "gives no token"),
    ] {
        assert_refused(from_gguf(file, Tokenizer::open), cause);
    }
}

#[test]
fn unusable_tokenizer_files_are_refused_by_their_cause() {
    assert_refused(from_folder(&[], Tokenizer::open), "has no tokenizer.json");
    for (pointer, value, cause) in [
        ("/model/merges", json!([["Ġzyzzyva", "Ġzyzzyva"]]), "gives no token"),
        ("/model/continuing_subword_prefix", json!("##"), "continuing_subword_prefix"),
        ("/model/vocab", json!(7), "tokenizer"),
        ("/decoder", json!({"type": "BPEDecoder", "suffix": "</w>"}), "is not byte-level, SentencePiece or WordPiece"),
        ("/decoder", json!({"type": "ByteLevel", "use_regex": 3}), "tokenizer.json"),
        ("/normalizer", json!({"type": "Precompiled", "precompiled_charsmap": null}), "precompiled_charsmap"),
    ] {
        let mut broken = json("byte-level.json");
        *broken.pointer_mut(pointer).unwrap() = value;
        assert_refused(from_folder(&[("tokenizer.json", broken)], Tokenizer::open), cause);
    }
}
