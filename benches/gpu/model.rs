//! A file with the tensors of Bonsai 2 27B and random weights.

use std::path::Path;

use tensorweld_codegen::testing::random_blocks;
use tensorweld_formats::Format;
use tensorweld_formats::testing::Gguf;

const WIDTH: usize = 5120;
const FFN: usize = 17408;
const VOCABULARY: usize = 248_320;
/// The width of either mixer's output.
const MIXED: usize = 6144;
const CHANNELS: usize = 10240;
const VALUE_HEADS: usize = 48;
/// A matrix repeats this many random rows.
const DISTINCT_ROWS: usize = 16;

pub fn write(path: &Path, format: Format, layers: usize) {
    let settings = [
        ("block_count", layers),
        ("context_length", 262_144),
        ("embedding_length", WIDTH),
        ("feed_forward_length", FFN),
        ("attention.head_count", 24),
        ("attention.head_count_kv", 4),
        ("attention.key_length", 256),
        ("rope.dimension_count", 64),
        ("ssm.conv_kernel", 4),
        ("ssm.state_size", 128),
        ("ssm.group_count", 16),
        ("ssm.time_step_rank", VALUE_HEADS),
    ];
    let file =
        settings.into_iter().fold(Gguf::new("qwen35"), |file, (key, value)| file.set(&format!("qwen35.{key}"), value));
    let mut model = Model { file, format, random: fastrand::Rng::with_seed(1), rotated: Vec::new() };
    model.matrix("token_embd.weight", [VOCABULARY, WIDTH], format);
    for layer in 0..layers {
        model.layer(&format!("blk.{layer}"), layer % 4 < 3);
    }
    model.constant("output_norm.weight", &[WIDTH], 1.0);
    model.rotated("output", [VOCABULARY, WIDTH]);

    let Model { file, mut random, rotated, .. } = model;
    let signs: Vec<i32> = (0..WIDTH + MIXED + FFN).map(|_| if random.bool() { 1 } else { -1 }).collect();
    file.set("qwen35.attention.layer_norm_rms_epsilon", 1e-6)
        .set("qwen35.rope.freq_base", 1e7)
        .set("qwen35.rope.dimension_sections", vec![11, 11, 10, 0])
        .set("prism.hadamard.version", 1)
        .set("prism.hadamard.block_size", 1024)
        .set("prism.hadamard.transform", "normalized-sylvester-walsh-hadamard")
        .set("prism.hadamard.axis", "input-last-dimension")
        .set("prism.hadamard.sign_mode", "explicit")
        .set("prism.hadamard.sign_widths", vec![WIDTH, MIXED, FFN])
        .set("prism.hadamard.sign_values", signs)
        .set("prism.hadamard.weight_names", rotated.iter().map(String::as_str).collect::<Vec<_>>())
        .set("prism.hadamard.inverse_weight_names", vec!["token_embd.weight"])
        .set("prism.hadamard.gdn_v_grouped", true)
        .write(path);
}

struct Model {
    file: Gguf,
    format: Format,
    random: fastrand::Rng,
    rotated: Vec<String>,
}

impl Model {
    fn layer(&mut self, block: &str, is_recurrent: bool) {
        let mut matrices = vec![("ffn_gate", [FFN, WIDTH]), ("ffn_up", [FFN, WIDTH]), ("ffn_down", [WIDTH, FFN])];
        let mut gains = vec![("attn_norm", WIDTH), ("post_attention_norm", WIDTH)];
        if is_recurrent {
            matrices.extend([
                ("attn_qkv", [CHANNELS, WIDTH]),
                ("attn_gate", [MIXED, WIDTH]),
                ("ssm_out", [WIDTH, MIXED]),
            ]);
            gains.push(("ssm_norm", 128));
            for name in ["ssm_alpha", "ssm_beta"] {
                self.matrix(&format!("{block}.{name}.weight"), [VALUE_HEADS, WIDTH], Format::BF16);
            }
            self.constant(&format!("{block}.ssm_conv1d.weight"), &[CHANNELS, 4], 0.4);
            self.constant(&format!("{block}.ssm_a"), &[VALUE_HEADS], -0.1);
            self.constant(&format!("{block}.ssm_dt.bias"), &[VALUE_HEADS], 0.1);
        } else {
            matrices.extend([("attn_q", [2 * MIXED, WIDTH]), ("attn_k", [1024, WIDTH]), ("attn_v", [1024, WIDTH])]);
            matrices.push(("attn_output", [WIDTH, MIXED]));
            gains.extend([("attn_q_norm", 256), ("attn_k_norm", 256)]);
        }
        matrices.into_iter().for_each(|(name, shape)| self.rotated(&format!("{block}.{name}"), shape));
        gains.into_iter().for_each(|(name, width)| self.constant(&format!("{block}.{name}.weight"), &[width], 1.0));
    }

    fn rotated(&mut self, name: &str, shape: [usize; 2]) {
        let name = format!("{name}.weight");
        self.matrix(&name, shape, self.format);
        self.rotated.push(name);
    }

    fn matrix(&mut self, name: &str, shape: [usize; 2], format: Format) {
        let rows = random_blocks(&mut self.random, format, DISTINCT_ROWS * shape[1], (shape[1] as f32).sqrt().recip());
        self.add(name, &shape, format, &rows, shape[0] / DISTINCT_ROWS);
    }

    fn constant(&mut self, name: &str, shape: &[usize], value: f32) {
        self.add(name, shape, Format::F32, &value.to_le_bytes(), shape.iter().product());
    }

    fn add(&mut self, name: &str, shape: &[usize], format: Format, data: &[u8], repeats: usize) {
        let file = std::mem::take(&mut self.file).tensor(name, shape, format, data);
        self.file = file.edit_tensor(name, |tensor| tensor.repeats = repeats);
    }
}
