//! A buffer that grows: in place where the driver can do that, and otherwise by moving to a larger one.

use tensorweld_driver::{Binding, Driver, Result, Target};

/// What a [`GrowableBuffer`] is to become.
#[derive(Clone, Copy)]
pub(super) struct Growth {
    pub bytes: usize,
    /// The most bytes that it will ever be asked to hold.
    pub max_bytes: usize,
    /// Whether its contents must be copied if it moves.
    pub keeps_contents: bool,
    /// What names it in the error when memory runs out.
    pub purpose: &'static str,
}

/// A buffer that is allocated when it first grows.
#[derive(Default)]
pub(super) struct GrowableBuffer(Option<Binding>);

impl GrowableBuffer {
    /// Makes the buffer hold at least `growth.bytes`, and returns whether it has moved. After a failure it is as before.
    pub fn grow(&mut self, driver: &mut dyn Driver, growth: Growth) -> Result<bool> {
        let Growth { keeps_contents, purpose, .. } = growth;
        let [bytes, max_bytes] =
            [growth.bytes, growth.max_bytes].map(|bytes| bytes.max(1).next_multiple_of(Target::ALIGNMENT));
        if let Some(present) = &mut self.0
            && (bytes <= present.bytes.end || driver.grow_in_place(present.buffer, bytes, purpose)?)
        {
            present.bytes.end = present.bytes.end.max(bytes);
            return Ok(false);
        }
        let buffer = driver.allocate_growable(bytes, max_bytes, purpose)?;
        if let Some(old) = self.0.replace(Binding { buffer, bytes: 0..bytes }) {
            if keeps_contents {
                driver.copy(&old, buffer, 0)?;
            }
            driver.free(old.buffer);
        }
        Ok(true)
    }

    pub fn whole(&self) -> Binding {
        self.0.clone().expect("it has grown once")
    }
}
