//! `--image` and `--mmproj`.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};
use tensorweld_formats::testing::Gguf;

use crate::support::*;

const MODEL: &str = "bonsai2-tied.gguf";
const PROJECTOR: &str = "bonsai2-tied.mmproj.gguf";

fn images(name: &str) -> PathBuf {
    fixture("../images").join(name)
}

fn ask(model: PathBuf, image: &str) -> Invocation {
    tensorweld("run", model).flags("-p Hello -n 6 --temperature 0 --ignore-eos").option("--image", images(image))
}

fn ask_named(image: &str) -> Invocation {
    ask(fixture(MODEL), image).option("--mmproj", images(PROJECTOR))
}

#[test]
fn an_image_goes_in_front_of_the_first_message() {
    let reply = ask_named("wide.png").json();
    let markers = "<|vision_start|><|image_pad|><|vision_end|>";
    let model = fixture(MODEL);
    let projector = images(PROJECTOR);
    let run = || tensorweld("run", &model).flags("-n 6 --temperature 0 --ignore-eos").option("--mmproj", &projector);
    let raw = run()
        .flags("--raw")
        .option("-p", format!("<|im_start|>user\n{markers}Hello<|im_end|>\n<|im_start|>assistant\n"));
    for same in [raw, run().stdin("Hello\n")] {
        let same = same.option("--image", images("wide.png")).json();
        assert_eq!((&same["tokens"], &same["prompt_tokens"]), (&reply["tokens"], &reply["prompt_tokens"]));
    }
    assert_ne!(ask_named("tall.png").json()["tokens"], reply["tokens"]);

    let length = |reply: Value| reply["prompt_tokens"].as_u64().unwrap();
    assert_eq!(length(reply) - length(ask_named("wide.png").flags("--image-tokens 1").json()), 7);
}

#[test]
fn the_projector_is_found_beside_the_model_or_in_it() {
    let scratch = Scratch::new();
    let copy = |name: &str, from: PathBuf| scratch.file(name, fs::read(from).unwrap());
    let model = copy("Tree-2B-PTQ1_0.gguf", fixture(MODEL));
    copy("Bush-2B-mmproj-F16.gguf", images(PROJECTOR));
    copy("mmproj-F16.gguf", images("qwen4exp.mmproj.gguf"));
    let output = ask(model.clone(), "wide.png").fails(&["no vision projector", "--mmproj"]);
    assert!(output.stderr.contains("passed over") && !output.stderr.contains("Bush"), "{}", output.stderr);
    copy("mmproj-tree-2b-Q8_0.gguf", images(PROJECTOR));
    assert_eq!(ask(model, "wide.png").json()["tokens"], ask_named("wide.png").json()["tokens"]);

    let text = fixture("qwen35-safetensors");
    let tower = images("qwen35-safetensors.mmproj");
    let read = |path: PathBuf| serde_json::from_slice::<Value>(&fs::read(path).unwrap()).unwrap();
    let mut config = read(text.join("config.json"));
    config["vision_config"] = read(tower.join("config.json"))["vision_config"].take();
    scratch.file("config.json", config.to_string());
    copy("preprocessor_config.json", tower.join("preprocessor_config.json"));
    copy("tower.safetensors", tower.join("model.safetensors"));
    for name in ["tokenizer.json", "tokenizer_config.json"].iter() {
        _ = copy(name, text.join(name));
    }
    // The text's file has a tensor of the tower's, which is renamed.
    let mut weights = fs::read(text.join("model.safetensors")).unwrap();
    let at = weights.windows(6).position(|name| name == b"visual").unwrap();
    weights[at] = b'V';
    scratch.file("text.safetensors", weights);
    let shards = json!({"model.language_model.norm.weight": "text.safetensors", "model.visual.pos_embed.weight": "tower.safetensors"});
    scratch.file("model.safetensors.index.json", json!({"weight_map": shards}).to_string());
    let named = ask(text, "wide.png").option("--mmproj", tower).json();
    assert_eq!(ask(scratch.path(""), "wide.png").json()["tokens"], named["tokens"]);
}

#[test]
fn gemma_frames_an_image_as_its_processors_do() {
    let gemma3 = "\n\n<start_of_image><image_soft_token><end_of_image>\n\n";
    // The vocabulary of this GGUF file has no `<image_soft_token>`.
    let older_gemma3 = &gemma3.replace("<image_soft_token>", "<pad>");
    for (name, markers) in [("gemma3", gemma3), ("gemma3.gguf", older_gemma3), ("gemma4", "<|image><|image|><image|>")]
    {
        let model = fixture("../multimodal").join(name);
        let raw = tensorweld("run", &model)
            .flags("-n 6 --temperature 0 --ignore-eos --raw")
            .option("-p", format!("<|im_start|>user\n{markers}Hello<|im_end|>\n<|im_start|>assistant\n"))
            .option("--image", images("wide.png"))
            .json();
        let chat = ask(model, "wide.png").json();
        assert_eq!((&raw["tokens"], &raw["prompt_tokens"]), (&chat["tokens"], &chat["prompt_tokens"]), "{name}");
    }
}

#[test]
fn what_a_multimodal_model_cannot_honour_is_refused() {
    let multimodal = |name: &str| fixture("../multimodal").join(name);
    ask(multimodal("gemma3"), "wide.png").flags("--image-tokens 4").fails(&["every image is 9 tokens", "limited to 4"]);

    let scratch = Scratch::new();
    let projector = |name: &str| Gguf::load(multimodal(&format!("{name}.mmproj.gguf")));
    let flat = vec![false; 3];
    for (name, edited, cause) in [
        ("qwen3_vl", projector("qwen3_vl").set("clip.vision.is_deepstack_layers", flat), "the model takes 2"),
        ("gemma3", projector("gemma3").set("clip.vision.projector.scale_factor", 4), "windows of 4 patches"),
        ("gemma3", projector("gemma3").set("clip.vision.image_size", 48), "36 position embeddings for 12 × 12"),
        ("gemma3", projector("gemma4"), "a gemma4v tower, which no gemma3 model uses"),
        ("gemma4", projector("gemma4").set("clip.vision.image_max_pixels", 1 << 20), "expected two tables"),
        ("gemma4-e2b", projector("gemma4-e2b").remove_tensor("v.blk.1.ffn_up.output_max"), "output_max is missing"),
    ] {
        let edited = scratch.file("edited.gguf", edited.to_bytes());
        ask(multimodal(&format!("{name}.gguf")), "wide.png").option("--mmproj", edited).fails(&[cause]);
    }
}

#[test]
fn a_tower_can_be_dumped() {
    let plan = tensorweld("dump", images(PROJECTOR)).flags("--stage plan --shape prefill").succeeds().stdout;
    assert!(plan.contains("join_rows") && plan.contains("v.blk.1.attn_qkv") && !plan.contains("slow"), "{plan}");
    for name in ["qwen3_vl", "gemma3", "gemma4", "gemma4-e2b", "gemma4_unified"] {
        let projector = fixture("../multimodal").join(format!("{name}.mmproj.gguf"));
        let plan = tensorweld("dump", projector).flags("--stage plan --shape prefill").succeeds().stdout;
        assert!(plan.contains("join_rows") && !plan.contains("slow"), "{plan}");
    }
}

#[test]
fn a_projector_or_an_image_that_does_not_fit_is_refused_with_the_cause() {
    let scratch = Scratch::new();
    let file = || Gguf::load(images(PROJECTOR));
    let with = |projector| ask(fixture(MODEL), "wide.png").option("--mmproj", projector);
    with(images("qwen4exp.mmproj.gguf")).fails(&["cannot be this model's projector", "a width of 128, not 256"]);
    with(images("glm5next.mmproj.gguf")).fails(&["a glm5v tower, which no qwen35 model uses"]);
    with(fixture(LLAMA)).fails(&["a llama model, and no vision tower"]);
    for (edited, cause) in [
        (file().set("clip.projector_type", "pixtral"), "its type is \"pixtral\""),
        (file().set("clip.vision.is_deepstack_layers", vec![false, true]), "deepstack"),
        (file().set("clip.vision.image_std", vec![0.5f32, 0.0, 0.5]), "image_std"),
        (file().remove_tensor("mm.2.weight"), "mm.2.weight is missing"),
    ] {
        with(scratch.file("edited.gguf", edited.to_bytes())).fails(&["edited.gguf", cause]);
    }
    tensorweld("run", images(PROJECTOR)).flags("--raw -p Hello").fails(&["this is a vision projector"]);

    let cut = scratch.file("cut.png", &fs::read(images("wide.png")).unwrap()[..999]);
    ask_named("wide.png").option("--image", cut).fails(&["cut.png: the image is corrupt"]);
    ask_named("wide.png").flags("--raw").fails(&["places for 0 images, but 1 were given"]);
    ask_named("wide.png").flags("--context 20").fails(&["does not fit"]);
    let logits = tensorweld("logits", fixture(MODEL))
        .option("--mmproj", images(PROJECTOR))
        .option("--out", scratch.path("out.npy"));
    let logits = logits.option("--tokens", scratch.file("ids", "1 318 318 2")).option("--image", images("wide.png"));
    logits.fails(&["image 1 takes 8 tokens, but has 2 pads"]);
}
