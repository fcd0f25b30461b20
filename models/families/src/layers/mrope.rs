//! Qwen's interleaved multimodal RoPE (M-RoPE): the pairs follow time, row and column in turn, until the row's or the
//! column's section is used up. The remaining pairs follow time.

use tensorweld_extend::{BuildResult, Key, RopeSettings, Source};

/// The numbers of pairs that follow time, row and column: transformers' `mrope_section`.
pub(crate) struct MropeSections {
    pub sections: Vec<usize>,
    /// The number of pairs after which the sections repeat.
    period: usize,
}

impl MropeSections {
    pub fn read(source: &Source<'_>, default: [usize; 3]) -> BuildResult<Self> {
        let stated = RopeSettings::read(source)?.get("dimension_sections", "mrope_section")?;
        let sections: Vec<usize> = stated.unwrap_or(default.into());
        // Another order changes nothing in text, so it is refused only with images.
        if !Self::has_usual_order(source)? && source.sees_images() {
            source.require_if_present(SECTION_ORDER, "tyxz")?;
        }
        let total = sections.iter().fold(0, |total, &count| usize::saturating_add(total, count));
        // llama.cpp repeats the sections.
        Ok(Self { sections, period: if source.is_gguf() { total.max(1) } else { usize::MAX } })
    }

    /// Whether a GGUF file's sections are those of time, row and column, in that order.
    pub fn has_usual_order(source: &Source<'_>) -> BuildResult<bool> {
        Ok(source.get(SECTION_ORDER)?.unwrap_or("tyxz") == "tyxz")
    }

    /// Whether a pair's turn falls within its coordinate's section.
    pub fn covers(&self, pair: usize) -> bool {
        let pair = pair % self.period;
        self.sections.get(pair % 3).is_some_and(|&count| pair / 3 < count)
    }

    /// The coordinate that a pair follows: 0 for time, 1 for the row and 2 for the column.
    pub fn axis(&self, pair: usize) -> usize {
        if self.covers(pair) { pair % self.period % 3 } else { 0 }
    }
}

const SECTION_ORDER: Key<'static> = ("rope.section_order", &[]);
