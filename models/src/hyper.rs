//! Hyper-connections: a residual of four streams, which each sublayer reads and writes by weights that they decide.

use tensorweld_graph::{Reduction, Scope, Value, ensure};
use tensorweld_ops::{Layers, softmax};

use crate::decoder::Decoder;
use crate::{Result, Source};

pub(crate) const STREAMS: usize = 4;

pub(crate) struct HyperConnections {
    rounds: usize,
    /// Keeps weights and their sums above zero.
    margin: f32,
    eps: f32,
}

impl HyperConnections {
    pub fn read(source: &Source<'_>, decoder: &Decoder) -> Result<Self> {
        check_streams(source)?;
        let rounds = source.size(("hyper_connection.sinkhorn_iterations", &[]))?;
        Ok(Self { rounds, margin: source.positive(("hyper_connection.epsilon", &[]), None)?, eps: decoder.eps })
    }

    /// Passes `[streams, width]` through a sublayer, whose connections' tensors are named after `name`.
    pub fn around<'g>(
        &self,
        s: Scope<'g>,
        name: &str,
        streams: Value<'g>,
        sublayer: impl FnOnce(Value<'g>) -> Value<'g>,
    ) -> Value<'g> {
        let [read, write, mix] = self.logits(s, name, streams, [STREAMS, STREAMS, STREAMS * STREAMS]);
        let y = sublayer(self.weigh(streams, read));
        let mix = (softmax(mix.reshape(&[STREAMS, STREAMS])) + self.margin).sinkhorn(self.rounds, self.margin);
        let each = streams.reshape(&[STREAMS, 1, streams.shape().last()]) * mix.reshape(&[STREAMS, STREAMS, 1]);
        each.reduce(Reduction::Sum, 0).reshape(streams.shape().axes())
            + y * (write.sigmoid() * 2.0).reshape(&[STREAMS, 1])
    }

    /// Reads the streams one last time.
    pub fn merge<'g>(&self, s: Scope<'g>, streams: Value<'g>) -> Value<'g> {
        let [read] = self.logits(s, "output_hc", streams, [STREAMS]);
        self.weigh(streams, read)
    }

    /// A projection of all streams, normalised together, in parts that each have a scale.
    fn logits<'g, const N: usize>(
        &self,
        s: Scope<'g>,
        name: &str,
        streams: Value<'g>,
        parts: [usize; N],
    ) -> [Value<'g>; N] {
        let (all, total) = (streams.flatten(), parts.iter().sum());
        // Normalising the few results spares a pass over the streams.
        let logits = s.linear(&format!("{name}_fn"), all, total) * ((all * all).mean() + self.eps).rsqrt();
        let scales = s.weight(&format!("{name}_scale")).split([1; N]).into_iter().zip(parts);
        let scales = scales.map(|(scale, length)| scale * s.constant(&vec![1.0; length])).reduce(Value::concat);
        (logits * scales.unwrap_or(logits) + s.weight(&format!("{name}_base")).expect_shape(&[total])).split(parts)
    }

    fn weigh<'g>(&self, streams: Value<'g>, logits: Value<'g>) -> Value<'g> {
        (streams * (logits.sigmoid() + self.margin).reshape(&[STREAMS, 1])).reduce(Reduction::Sum, 0).flatten()
    }
}

/// Refuses a file with another number of streams.
pub(crate) fn check_streams(source: &Source<'_>) -> Result<()> {
    let key = ("hyper_connection.count", &[][..]);
    let streams = source.size(key)?;
    ensure!(streams == STREAMS, "{} is {streams}; only {STREAMS} streams are supported", source.spelling(key));
    Ok(())
}

/// `[streams, width]`, each of which is `x`.
pub(crate) fn spread(x: Value<'_>) -> Value<'_> {
    x * x.scope().constant(&[1.0; STREAMS]).reshape(&[STREAMS, 1])
}

/// The mean of `[streams, width]`.
pub(crate) fn mean(streams: Value<'_>) -> Value<'_> {
    streams.reduce(Reduction::Sum, 0).flatten() / STREAMS as f32
}
