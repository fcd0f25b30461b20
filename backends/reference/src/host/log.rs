//! A scan's log of draft tokens: their rows of each operand, one operand after another.
//!
//! The scan's value stays as it was before them. The next forward pass first replays the accepted ones from here.

use smallvec::SmallVec;
use tensorweld_graph::{DType, MAX_DRAFT_TOKENS, Rows, Segment, Type};

/// The 32-bit words that the log keeps of an operand for each token: zero for one that is the same for every token.
fn row_words(ty: &Type) -> usize {
    if ty.rows == Rows::Tokens && ty.dtype != DType::State { ty.width() } else { 0 }
}

/// The size of the log of an anchor with these operands, in 32-bit words.
pub fn words(operands: &[Type]) -> usize {
    MAX_DRAFT_TOKENS * operands.iter().map(row_words).sum::<usize>()
}

/// An anchor's operands, with the logged rows in place of the batch's own.
pub fn operands<'a>(mut log: &'a [f32], types: &[Type], inputs: &[&'a [f32]]) -> SmallVec<[&'a [f32]; 8]> {
    let logged = |(ty, &input)| match row_words(ty) {
        0 => input,
        width => log.split_off(..MAX_DRAFT_TOKENS * width).expect("the log has every operand"),
    };
    types.iter().zip(inputs).map(logged).collect()
}

/// Logs a segment's draft tokens.
pub fn keep(mut log: &mut [f32], types: &[Type], inputs: &[&[f32]], segment: &Segment) {
    for (width, input) in types.iter().map(row_words).zip(inputs) {
        let rows = log.split_off_mut(..MAX_DRAFT_TOKENS * width).expect("the log has every operand");
        rows[..segment.drafts * width]
            .copy_from_slice(&input[segment.committed().end * width..segment.tokens.end * width]);
    }
}
