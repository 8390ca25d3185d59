//! Chooses the kernel, and with it the instruction set of the whole process.

use anyhow::{Context, Result, ensure};

use super::self_check;
use super::tile::kernel::Kernel;
use super::tile::plain;
#[cfg(target_arch = "x86_64")]
use super::tile::x86;
#[cfg(target_arch = "aarch64")]
use super::tile::{i8mm, neon};

impl Kernel {
    /// The kernels that this CPU can run, the fastest first.
    pub fn available() -> Vec<Self> {
        let mut kernels = vec![];
        #[cfg(target_arch = "x86_64")]
        kernels.extend(x86::available());
        #[cfg(target_arch = "aarch64")]
        kernels.extend(i8mm::available().into_iter().chain([neon::KERNEL]));
        kernels.push(plain::PORTABLE);
        kernels
    }

    /// Looks up the named kernel, or else the fastest. It runs none of the kernel's code.
    pub fn named(name: Option<&str>) -> Result<Self> {
        let available = Self::available();
        let Some(name) = name else {
            return Ok(available[0]);
        };
        let found = available.into_iter().find(|kernel| kernel.name() == name);
        found.with_context(|| {
            format!(
                "this CPU has no kernel {name:?}; it can run {}",
                available_names()
            )
        })
    }

    /// Checks the kernel's packing, its inner loops and its elementwise loops against plain Rust.
    pub fn self_check(self) -> Result<()> {
        ensure!(
            self_check::passes(self),
            "kernel {} gives wrong results on this CPU; choose another with --kernel ({})",
            self.name(),
            available_names()
        );
        Ok(())
    }

    /// Looks a kernel up and checks it. From then on, `vectorized` uses no wider instructions than
    /// that kernel does.
    pub fn select(name: Option<&str>) -> Result<Self> {
        let kernel = Self::named(name)?;
        kernel.self_check()?;
        kernel.instructions().make_current();
        Ok(kernel)
    }
}

fn available_names() -> String {
    let names: Vec<_> = Kernel::available().into_iter().map(Kernel::name).collect();
    names.join(", ")
}
