//! Shows a graph, its fused steps or a plan, under the names that the model used, as text, JSON, DOT or HTML.

mod dot;
mod html;
mod listing;
mod steps;
mod text;

pub use steps::{DevicePlan, Steps};
pub use text::GraphText;
