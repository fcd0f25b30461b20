//! Progress bars. They draw on stderr if it is a terminal, and vanish when dropped.

use std::mem::discriminant;
use std::ops::ControlFlow;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tensorweld::LoadProgress;

/// A bar that counts bytes.
fn bytes(message: &str) -> ProgressBar {
    bar("{msg} {wide_bar} {decimal_bytes} of {decimal_total_bytes}, {eta} left", message)
}

/// A bar that counts tokens.
pub fn tokens(message: &str, total: usize) -> ProgressBar {
    let bar = bar("{spinner} {msg} {wide_bar} {pos} of {len} tokens", message);
    bar.set_length(total as u64);
    bar.enable_steady_tick(Duration::from_millis(250));
    bar
}

/// Shows a bar for a GPU's kernels, and then one for the weights.
pub fn loading() -> impl Fn(LoadProgress) -> ControlFlow<()> + Sync {
    let current = Mutex::new((None, ProgressBar::hidden()));
    move |progress| {
        let (start, done, total): (fn() -> ProgressBar, _, _) = match progress {
            LoadProgress::Kernels { done, total } => {
                (|| bar("{msg} {wide_bar} {pos} of {len} kernels", "compiling"), done, total)
            }
            LoadProgress::Weights { done, total } => (|| bytes("loading"), done, total),
            _ => return ControlFlow::Continue(()),
        };
        let (stage, bar) = &mut *current.lock().unwrap_or_else(PoisonError::into_inner);
        if stage.replace(discriminant(&progress)) != Some(discriminant(&progress)) {
            bar.finish_and_clear();
            *bar = start();
        }
        bar.set_length(total);
        bar.set_position(done);
        ControlFlow::Continue(())
    }
}

fn bar(template: &str, message: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    ProgressBar::no_length().with_style(style).with_message(message.to_owned()).with_finish(ProgressFinish::AndClear)
}

/// Names each file as its download begins, and shows a bar for it.
#[cfg(feature = "hub")]
pub fn downloads() -> impl Fn(tensorweld::hub::Download) + Send + Sync {
    let current = Mutex::new((String::new(), ProgressBar::hidden()));
    move |download| {
        let (file, bar) = &mut *current.lock().unwrap_or_else(PoisonError::into_inner);
        if file != download.file {
            bar.finish_and_clear();
            super::streams::note(format_args!(
                "downloading {} ({})",
                download.file,
                indicatif::DecimalBytes(download.total)
            ));
            *file = download.file.to_owned();
            *bar = bytes("downloading");
            bar.set_length(download.total);
        }
        bar.set_position(download.done);
    }
}
