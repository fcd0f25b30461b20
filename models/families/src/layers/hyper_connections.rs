//! Manifold-constrained hyper-connections (mHC): the residual is four streams, which each sublayer reads, writes and
//! mixes with weights that are computed from the streams themselves.

use tensorweld_extend::{BuildResult, Key, Layers, NameTable, Scope, Source, Value, ensure, softmax};

/// The number of residual streams: transformers' `hc_mult`.
pub(crate) const STREAMS: usize = 4;

/// The safetensors names of the hyper-connections around a layer's two sublayers, as published and in mlx-vlm.
pub(crate) const HYPER_CONNECTION_NAMES: NameTable = &[
    ("hc_attn_fn.weight", "hc_attn_fn"),
    ("hc_attn_base.weight", "hc_attn_base"),
    ("hc_attn_scale.weight", "hc_attn_scale"),
    ("hc_ffn_fn.weight", "hc_ffn_fn"),
    ("hc_ffn_base.weight", "hc_ffn_base"),
    ("hc_ffn_scale.weight", "hc_ffn_scale"),
    ("hc_attn_fn.weight", "attn_hc.fn"),
    ("hc_attn_base.weight", "attn_hc.base"),
    ("hc_attn_scale.weight", "attn_hc.scale"),
    ("hc_ffn_fn.weight", "ffn_hc.fn"),
    ("hc_ffn_base.weight", "ffn_hc.base"),
    ("hc_ffn_scale.weight", "ffn_hc.scale"),
];

pub(crate) struct HyperConnections {
    hc_sinkhorn_iters: usize,
    /// Keeps the weights and their sums above zero.
    hc_eps: f32,
    rms_norm_eps: f32,
}

impl HyperConnections {
    /// Passes `streams`, which is `[STREAMS, hidden_size]`, through a sublayer. `name` is the prefix of the weights.
    pub fn around<'g>(
        &self,
        s: Scope<'g>,
        name: &str,
        streams: Value<'g>,
        sublayer: impl FnOnce(Value<'g>) -> Value<'g>,
    ) -> Value<'g> {
        let [pre, post, mix] = self.logits(s, name, streams, [STREAMS, STREAMS, STREAMS * STREAMS]);
        let y = sublayer(self.weighted_sum(streams, pre));

        let mix = softmax(mix.reshape(&[STREAMS, STREAMS])) + self.hc_eps;
        let mix = mix.sinkhorn(self.hc_sinkhorn_iters, self.hc_eps);
        let streams = streams.within(s.child(name));
        let terms = streams.reshape(&[STREAMS, 1, streams.shape().last()]) * mix.reshape(&[STREAMS, STREAMS, 1]);
        let mixed = terms.sum_axis(0).reshape(streams.shape().axes());
        mixed + y.within(streams.scope()) * (post.sigmoid() * 2.0).reshape(&[STREAMS, 1])
    }

    /// Merges the streams into one `[hidden_size]`, after the last layer.
    pub fn merge<'g>(&self, s: Scope<'g>, streams: Value<'g>) -> Value<'g> {
        let [pre] = self.logits(s, "output_hc", streams, [STREAMS]);
        self.weighted_sum(streams, pre)
    }

    /// A projection of all streams, which are normalised together. It is split into `parts`, each with its own scale.
    fn logits<'g, const N: usize>(
        &self,
        s: Scope<'g>,
        name: &str,
        streams: Value<'g>,
        parts: [usize; N],
    ) -> [Value<'g>; N] {
        let flat = streams.within(s.child(name)).flatten();
        let outputs = parts.iter().sum();
        // Normalising the few results, rather than the input, saves a pass over the streams.
        let logits =
            s.linear(&format!("{name}_fn"), flat, outputs) * ((flat * flat).mean() + self.rms_norm_eps).rsqrt();
        let part_scales = s.weight(&format!("{name}_scale")).split([1; N]).into_iter().zip(parts);
        let scales = part_scales.map(|(scale, length)| scale * s.constant(&vec![1.0; length])).reduce(Value::concat);
        let scaled = logits * scales.unwrap_or(logits);
        let biased = scaled + s.weight(&format!("{name}_base")).expect_shape(&[outputs]);
        biased.within(s.child(name)).split(parts)
    }

    /// The sum of the streams, each weighted by the sigmoid of its logit.
    fn weighted_sum<'g>(&self, streams: Value<'g>, logits: Value<'g>) -> Value<'g> {
        (streams * (logits.sigmoid() + self.hc_eps).reshape(&[STREAMS, 1])).sum_axis(0).flatten()
    }

    pub fn read(source: &Source<'_>, rms_norm_eps: f32) -> BuildResult<Self> {
        check_stream_count(source, ("hyper_connection.count", &["hc_mult"]))?;
        Ok(Self {
            hc_sinkhorn_iters: source.size(("hyper_connection.sinkhorn_iterations", &["hc_sinkhorn_iters"]))?,
            hc_eps: source.positive(("hyper_connection.epsilon", &["hc_eps"]), None)?,
            rms_norm_eps,
        })
    }
}

/// Refuses a file whose setting `key` gives another number of streams than [`STREAMS`].
pub(crate) fn check_stream_count(source: &Source<'_>, key: Key<'_>) -> BuildResult<()> {
    let streams = source.size(key)?;
    ensure!(streams == STREAMS, "{} is {streams}; only {STREAMS} streams are supported", source.spelling(key));
    Ok(())
}

/// `[STREAMS, hidden_size]`, in which every stream is a copy of `x`.
pub(crate) fn expand_to_streams(x: Value<'_>) -> Value<'_> {
    x * x.scope().constant(&[1.0; STREAMS]).reshape(&[STREAMS, 1])
}

/// `[hidden_size]`: the mean of the streams.
pub(crate) fn mean_of_streams(streams: Value<'_>) -> Value<'_> {
    streams.sum_axis(0).flatten() / STREAMS as f32
}
