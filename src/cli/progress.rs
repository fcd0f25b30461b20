//! Progress bars. They draw on stderr if it is a terminal, and vanish when dropped.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A bar that counts bytes.
pub fn bytes(message: &str) -> ProgressBar {
    bar("{msg} {wide_bar} {decimal_bytes} of {decimal_total_bytes}, {eta} left", message)
}

/// A bar that counts tokens.
pub fn tokens(message: &str, total: usize) -> ProgressBar {
    let bar = bar("{spinner} {msg} {wide_bar} {pos} of {len} tokens", message);
    bar.set_length(total as u64);
    bar.enable_steady_tick(Duration::from_millis(250));
    bar
}

fn bar(template: &str, message: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    ProgressBar::no_length().with_style(style).with_message(message.to_owned()).with_finish(ProgressFinish::AndClear)
}

/// Names each file as its download begins, and shows a bar for it.
#[cfg(feature = "hub")]
pub fn downloads() -> impl Fn(tensorweld::hub::Download) + Send + Sync {
    use std::sync::{Mutex, PoisonError};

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
            (*file, *bar) = (download.file.to_owned(), bytes("downloading"));
            bar.set_length(download.total);
        }
        bar.set_position(download.done);
    }
}
