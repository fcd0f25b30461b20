//! Speculative decoding: drafts the next tokens of replies, for the model to verify in one forward pass.
//!
//! A draft token is accepted only if it is the very token that plain decoding would have sampled, so a wrong one costs
//! time and nothing else. There are four drafters: prompt lookup, an MTP head or its like, DFlash, and a separate draft
//! model. The [`Speculator`] chooses among them, and chooses each draft's length, from measured costs and acceptance
//! rates.

mod dflash;
mod draft_model;
mod drafter;
mod estimates;
mod mtp;
mod prompt_lookup;
mod speculator;

pub(crate) use dflash::DFlashDrafter;
pub(crate) use drafter::{AcceptanceRates, DraftJob, Drafter};
pub(crate) use mtp::MtpDrafter;
pub(crate) use speculator::{DraftChoice, Load, Speculator, size_class};

#[cfg(test)]
mod tests;
