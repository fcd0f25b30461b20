//! Derives BPE merges for the vocabularies that have none, but only an order of their tokens.

use tokenizers::models::bpe::{Merges, Vocab};

/// The maximum length of a token that merges can lead to. Every split of a token is looked up, at a cost that is
/// quadratic in its length. Real tokens are far shorter.
const MAX_PIECE_BYTES: usize = 1024;

/// The list of merges that behaves as SentencePiece and tiktoken do, which join whichever neighbours make the token of
/// the highest score. That is every split of one of the `scored` tokens into two others, best score first. Runs of spaces
/// tie and grow from the left, so longer parts go first.
pub(super) fn implied_merges<'t>(scored: impl Iterator<Item = (&'t str, f32)>, vocabulary: &Vocab) -> Merges {
    let mut merges = Vec::new();
    for (token, score) in scored.filter(|(token, _)| token.len() <= MAX_PIECE_BYTES) {
        let splits = token.char_indices().skip(1).map(|(offset, _)| token.split_at(offset));
        let splits = splits.filter(|&(left, right)| vocabulary.contains_key(left) && vocabulary.contains_key(right));
        merges.extend(splits.map(|(left, right)| (score, (left.len(), right.len()), left, right)));
    }
    merges.sort_by(|(score, lengths, ..), (other_score, other_lengths, ..)| {
        other_score.total_cmp(score).then(other_lengths.cmp(lengths))
    });
    merges.into_iter().map(|(_, _, left, right)| (left.to_owned(), right.to_owned())).collect()
}

/// The score of a token in a vocabulary whose ids are in the order of training.
pub(super) fn score_of_rank(id: u32) -> f32 {
    -(id as f32)
}
