//! A scan's log of tentative tokens: their rows of each operand, one operand after another.
//!
//! The scan's value stays as it was before them. The next step first runs those that were kept again, from here.

use smallvec::SmallVec;
use tensorweld_graph::{DType, MAX_DRAFT_TOKENS, Rows, Segment, Type};

/// Zero for an operand that is the same for every token.
fn row_words(ty: &Type) -> usize {
    if ty.rows == Rows::Tokens && ty.dtype != DType::State { ty.width() } else { 0 }
}

pub fn words(operands: &[Type]) -> usize {
    MAX_DRAFT_TOKENS * operands.iter().map(row_words).sum::<usize>()
}

/// The step's operands, with the logged rows in place of its own.
pub fn operands<'a>(mut log: &'a [f32], types: &[Type], inputs: &[&'a [f32]]) -> SmallVec<[&'a [f32]; 8]> {
    let logged = |(ty, &input)| match row_words(ty) {
        0 => input,
        width => log.split_off(..MAX_DRAFT_TOKENS * width).expect("the log has every operand"),
    };
    types.iter().zip(inputs).map(logged).collect()
}

/// Logs a segment's tentative tokens.
pub fn keep(mut log: &mut [f32], types: &[Type], inputs: &[&[f32]], segment: &Segment) {
    for (width, input) in types.iter().map(row_words).zip(inputs) {
        let rows = log.split_off_mut(..MAX_DRAFT_TOKENS * width).expect("the log has every operand");
        rows[..segment.drafts * width]
            .copy_from_slice(&input[segment.committed().end * width..segment.tokens.end * width]);
    }
}
