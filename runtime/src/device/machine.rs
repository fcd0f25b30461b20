//! What the GPUs' drivers report.

use std::cell::OnceCell;
use std::env;

use tensorweld_devices::{Adapter, Api};

/// The GPUs of a machine. Starting a driver takes time, so an API is asked only when its answer matters.
pub(crate) struct Machine {
    cuda: OnceCell<Result<Vec<Adapter>, String>>,
    wgpu: OnceCell<Result<Vec<Adapter>, String>>,
    /// Whether `CUDA_VISIBLE_DEVICES` says which NVIDIA cards this process may use.
    pub restricts_cuda: bool,
}

impl Machine {
    pub fn this() -> Self {
        let restricts_cuda = env::var_os("CUDA_VISIBLE_DEVICES").is_some();
        Self { cuda: OnceCell::new(), wgpu: OnceCell::new(), restricts_cuda }
    }

    /// A machine whose APIs give these answers.
    #[cfg(test)]
    pub fn with(cuda: Result<Vec<Adapter>, &str>, wgpu: Result<Vec<Adapter>, &str>) -> Self {
        let [cuda, wgpu] = [cuda, wgpu].map(|mut found| {
            found.iter_mut().flatten().enumerate().for_each(|(index, adapter)| adapter.index = index);
            found.map_err(str::to_owned).into()
        });
        Self { cuda, wgpu, restricts_cuda: false }
    }

    /// An API's devices, best first, or why it has none, with the remedy.
    pub fn adapters(&self, api: Api) -> Result<&[Adapter], &str> {
        let answer = match api {
            Api::Cuda => &self.cuda,
            Api::Wgpu => &self.wgpu,
        };
        let ask = || tensorweld_devices::adapters(api).map_err(|why| why.to_string());
        answer.get_or_init(ask).as_deref().map_err(String::as_str)
    }
}
