//! Names the devices that a model can run on, lists them, and chooses among them.

mod automatic;
mod list;
mod machine;
mod name;
mod resolved;

pub(crate) use automatic::choose_automatically;
pub use list::{DeviceInfo, DeviceKind, Devices, devices};
pub(crate) use machine::{HostMemory, Machine, default_threads};
pub use name::Device;
pub(crate) use resolved::ResolvedDevice;
