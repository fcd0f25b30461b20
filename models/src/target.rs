//! What drafters read from their target, the model that they draft for.

use tensorweld_graph::{Builder, Error, Value, ensure};

use crate::Result;

/// Refuses a drafter whose file `states` another size than its model has.
pub(crate) fn check_made_for(what: &str, states: Option<usize>, of_model: usize) -> Result<()> {
    let expected = states.unwrap_or(of_model);
    ensure!(expected == of_model, "it was made for a model with {what} of {expected}, not {of_model}");
    Ok(())
}

/// The concatenated outputs of these layers of the model. Several residual streams are averaged.
pub(crate) fn layer_outputs<'g>(builder: &'g Builder<'g>, layers: &[usize]) -> Result<Value<'g>> {
    let mut outputs = Vec::new();
    for layer in layers {
        let tapped = builder.tapped(builder.root().child(&format!("blk.{layer}")));
        let output = tapped.ok_or_else(|| Error(format!("it reads layer {layer}, which the model does not offer")))?;
        outputs.push(match *output.shape().axes() {
            [streams, _, ..] => output.sum_axis(0).flatten() / streams as f32,
            _ => output,
        });
    }
    Ok(outputs.into_iter().reduce(Value::concat).ok_or_else(|| Error("it reads no layer".to_owned()))?)
}
